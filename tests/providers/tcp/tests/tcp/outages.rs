//! Network outages, and connecting with tentative addresses, with IPv6 scopes, and at the lowest cost in descriptors.

use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use uct_core::{OpError, Settings};
use uct_tcp::bootstrap::{ConnectStatus, Connector, Server};
use uct_test_support::{
    NetworkNamespace, connect_nodes, progress_for, progress_until, run_isolated, wait_until,
};

use crate::fixture::{
    create_host_pair, exchange_messages, open_loopback, open_on_host, try_send, wait_first_close,
};

/// Starts to connect after `begin_outage`, calls `end_outage` after `duration`, and asserts that the
/// connection succeeds. Both functions get the client's host and the server's host.
fn check_outage(
    duration: Duration,
    begin_outage: fn(&[NetworkNamespace; 2]),
    end_outage: fn(&[NetworkNamespace; 2]),
) {
    let hosts = create_host_pair(&["10.0.0.1/24"], &["10.0.0.2/24"]);
    let [mut client, mut server] = hosts.each_ref().map(|host| open_on_host(host, "wire", &[]));
    begin_outage(&hosts);
    client.start_connect(0, &server.address()).unwrap();
    progress_for([&mut client, &mut server], duration);
    assert_eq!((client.log.open.len(), &client.log.closed[..]), (0, &[][..]));
    end_outage(&hosts);
    progress_until([&mut client, &mut server], |nodes| {
        nodes.iter().all(|node| node.log.open.len() == 1)
    });
    exchange_messages(&mut client, &mut server);
}

#[test]
fn connect_outlasts_a_local_link_that_is_down() {
    run_isolated(|| {
        check_outage(
            Duration::from_secs(1),
            |[client, _]| _ = client.run_ip("link set wire down"),
            |[client, _]| _ = client.run_ip("link set wire up"),
        );
    });
}

#[test]
fn connect_outlasts_failed_neighbour_resolution() {
    run_isolated(|| {
        // ARP gives up after 3 s, and the kernel then fails the connect with EHOSTUNREACH.
        check_outage(
            Duration::from_secs(5),
            |[_, server]| _ = server.run_ip("address del 10.0.0.2/24 dev wire"),
            |[_, server]| _ = server.run_ip("address add 10.0.0.2/24 dev wire"),
        );
    });
}

/// Drops every packet that leaves `host` while `is_dropping`, with no link event or neighbour failure.
fn set_packet_loss(host: &NetworkNamespace, is_dropping: bool) {
    host.enter();
    let arguments = if is_dropping {
        "qdisc add dev wire root pfifo limit 0"
    } else {
        "qdisc del dev wire root"
    };
    assert!(Command::new("tc").args(arguments.split(' ')).status().unwrap().success());
}

#[test]
fn connections_survive_an_outage_just_shorter_than_the_timeout() {
    run_isolated(|| {
        let [client_host, server_host] = create_host_pair(&["10.0.0.1/24"], &["10.0.0.2/24"]);
        let settings = &[("tcp_timeout", "5s")];
        let [mut idle, mut sending, mut closing] =
            [(); 3].map(|()| open_on_host(&client_host, "wire", settings));
        let [mut server, mut receiver] =
            [(); 2].map(|()| open_on_host(&server_host, "wire", settings));
        connect_nodes(&mut idle, &mut server).unwrap();
        connect_nodes(&mut sending, &mut receiver).unwrap();
        let [closing_endpoint, _] = connect_nodes(&mut closing, &mut receiver).unwrap();
        // The outage starts shortly before the first keepalive probe, when the last input is oldest.
        std::thread::sleep(Duration::from_millis(700));
        // The clients' packets reach their link, so their kernel counts them as sent.
        server_host.run_ip("address del 10.0.0.2/24 dev wire");
        let outage_start = Instant::now();
        try_send(&mut sending, b"delayed").unwrap();
        try_send(&mut closing, b"delayed").unwrap();
        closing.interface().abort(closing_endpoint);
        let remaining = Duration::from_millis(4800).saturating_sub(outage_start.elapsed());
        progress_for([&mut idle, &mut sending, &mut closing], remaining);
        server_host.run_ip("address add 10.0.0.2/24 dev wire");
        assert_eq!([&idle.log.closed[..], &sending.log.closed[..]], [&[][..]; 2]);
        progress_until([&mut sending, &mut closing, &mut receiver], |[_, _, receiver]| {
            !receiver.log.closed.is_empty() && receiver.log.messages.len() == 2
        });
        assert_eq!(
            Vec::from_iter(receiver.log.closed.iter().map(|closed| closed.error)),
            [OpError::PeerClosed]
        );
        exchange_messages(&mut idle, &mut server);
    });
}

#[test]
fn first_use_outlasts_an_outage_during_the_handshake() {
    run_isolated(|| {
        let hosts = create_host_pair(&["10.0.0.1/24"], &["10.0.0.2/24"]);
        let [mut client, mut server] =
            hosts.each_ref().map(|host| open_on_host(host, "wire", &[("tcp_timeout", "5s")]));
        // The server's kernel accepts the connection before the outage, and its process answers during the outage.
        client.start_connect(0, &server.address()).unwrap();
        client.progress_for(Duration::from_millis(700));
        set_packet_loss(&hosts[1], true);
        progress_for([&mut client, &mut server], Duration::from_millis(4700));
        set_packet_loss(&hosts[1], false);
        progress_until([&mut client, &mut server], |nodes| {
            assert!(nodes.iter().all(|node| node.log.closed.is_empty()));
            nodes.iter().all(|node| node.log.open.len() == 1)
        });
        exchange_messages(&mut client, &mut server);
    });
}

#[test]
fn tentative_ipv6_addresses_are_listened_on_and_connect_once_valid() {
    run_isolated(|| {
        for prefix in ["fd00", "fe80"] {
            let hosts = create_host_pair(&[], &[]);
            let [mut client, mut server] = [0, 1].map(|index| {
                let host = &hosts[index];
                host.enter();
                std::fs::write("/proc/sys/net/ipv6/conf/wire/dad_transmits", "2").unwrap();
                host.run_ip(&format!("address add {prefix}::{}/64 dev wire", index + 1));
                let node = open_on_host(host, "wire", &[]);
                assert!(host.run_ip("address show wire").contains("tentative"));
                node
            });
            connect_nodes(&mut client, &mut server).unwrap();
            exchange_messages(&mut client, &mut server);
        }
    });
}

#[test]
fn duplicate_ipv6_address_is_not_listened_on() {
    run_isolated(|| {
        let [host, _owner] = create_host_pair(&["fd00::1/64"], &["fd00::2/64"]);
        host.run_ip("address add fd00::2/64 dev wire");
        wait_until("duplicate address detection", || {
            host.run_ip("address show wire").contains("dadfailed")
        });
        let node = open_on_host(&host, "wire", &[]);
        assert!(
            node.notes().contains("fd00::1") && !node.notes().contains("fd00::2"),
            "{}",
            node.notes()
        );
    });
}

#[test]
fn unresponsive_addresses_delay_a_connect_only_by_their_head_starts() {
    run_isolated(|| {
        let [client_host, server_host] = create_host_pair(&["10.0.0.1/24"], &["10.0.0.2/24"]);
        let advertised = "10.0.0.3,10.0.0.4,10.0.0.5,10.0.0.6,10.0.0.7,10.0.0.2";
        let mut client = open_on_host(&client_host, "wire", &[]);
        let mut server =
            open_on_host(&server_host, "wire", &[("tcp_advertise_address", advertised)]);
        let start = Instant::now();
        connect_nodes(&mut client, &mut server).unwrap();
        assert!(start.elapsed() < Duration::from_secs(5), "elapsed={:?}", start.elapsed());
    });
}

#[test]
fn link_local_bootstrap_address_works_whatever_its_scope_id() {
    run_isolated(|| {
        let [client_host, server_host] = create_host_pair(&["fe80::1/64"], &["fe80::2/64"]);
        client_host.add_isolated_link("other", "fe80::9/64");
        let settings = Settings::default();
        for scope in ["", "%1", "%77"] {
            let address: SocketAddr = format!("[fe80::2{scope}]:5000").parse().unwrap();
            server_host.enter();
            let mut server = Server::bind(&[address], "password", &settings).unwrap().unwrap();
            assert!(server.addresses()[0].to_string().contains('%'));
            client_host.enter();
            let mut connector = Connector::new(&[address], "password", &settings).unwrap();
            wait_until("the bootstrap connection", || {
                assert!(server.accept(Instant::now()).is_none());
                match connector.wait(Instant::now()) {
                    ConnectStatus::Pending => false,
                    ConnectStatus::Connected(_) => true,
                    failure => panic!("{failure:?}"),
                }
            });
        }
    });
}

#[test]
fn idle_loopback_interface_holds_two_descriptors() {
    run_isolated(|| {
        let count_descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let (mut client, server) = (open_loopback(&[]), open_loopback(&[]));
        let initial_count = count_descriptors();
        let interfaces = [(); 10].map(|()| client.domain.resource().open().unwrap());
        assert_eq!(count_descriptors(), initial_count + 2 * interfaces.len());
        drop(interfaces);

        let (endpoint, _) = client.start_connect(0, &server.address()).unwrap();
        client.interface().abort(endpoint);
        wait_first_close(&mut client);
        assert_eq!(count_descriptors(), initial_count, "an aborted connect leaked a descriptor");
    });
}
