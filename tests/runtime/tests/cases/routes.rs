//! Connecting between hosts that have several interfaces, of which some do not reach the peer.

use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use uct::{Filter, MemoryType, Settings, Target};
use uct_test_support::{NetworkNamespace, run_isolated};

use crate::fixture::*;

/// Connects two hosts by the link `front0`.
fn connect_front_link([a, b]: &[NetworkNamespace; 2]) {
    NetworkNamespace::connect_veth("front0", [(a, &["10.0.0.1/24"]), (b, &["10.0.0.2/24"])]);
}

/// Sends a message from the first host to the second, and checks that it has used `front0`.
fn send_over_front_link(hosts: &[NetworkNamespace; 2]) {
    let settings = host_settings("tcp").with("net_devices", "all");
    let [mut a, mut b] = hosts.each_ref().map(|host| {
        host.enter();
        create_worker(settings.clone())
    });
    hosts[0].enter();
    let peer = a.add_peer(b.address()).unwrap();
    let send = a.send(peer, 1, b"hello").unwrap();
    wait_on_first(&mut [&mut a, &mut b], send).unwrap();
    assert_eq!(a.choice(peer, MemoryType::Host).unwrap().chosen.unwrap().device, "front0");
}

#[test]
fn ninth_interface_is_used() {
    run_isolated(|| {
        let hosts = [(); 2].map(|()| NetworkNamespace::create());
        for index in 0..8 {
            hosts[0].add_isolated_link(&format!("rail{index}"), &format!("10.1.{index}.1/24"));
        }
        connect_front_link(&hosts);
        hosts[0].run_ip("route add default via 10.0.0.254");
        send_over_front_link(&hosts);
    });
}

#[test]
fn silent_rails_lose_the_race_with_a_warning() {
    run_isolated(|| {
        let (producer, warnings) = channel();
        uct::log::set_handler(move |_, text| _ = producer.send(text.to_owned())).unwrap();
        let hosts = [(); 2].map(|()| NetworkNamespace::create());
        for (index, host) in hosts.iter().enumerate() {
            for rail in 0..2 {
                let (name, subnet) = (format!("rail{rail}"), format!("192.168.{rail}"));
                host.add_isolated_link(&name, &format!("{subnet}.{}/24", index + 1));
                // With a static neighbour entry, packets are lost without an ARP failure.
                let neighbour = format!("{subnet}.{} lladdr 02:00:00:00:00:01", 2 - index);
                host.run_ip(&format!("neigh add {neighbour} dev {name}"));
            }
        }
        connect_front_link(&hosts);
        send_over_front_link(&hosts);
        let warnings = Vec::from_iter(warnings.try_iter()).join("\n");
        assert_contains(warnings, &["connected over tcp on front0", "rail0", "rail1"]);
    });
}

/// Creates a sender and a receiver that have not added each other, on the two `hosts`.
fn create_pair(hosts: &[NetworkNamespace; 2]) -> Pair {
    let settings = host_settings("tcp").with("net_devices", "all");
    let [mut sender, receiver] = hosts.each_ref().map(|host| {
        host.enter();
        create_worker(settings.clone())
    });
    hosts[0].enter();
    let to_receiver = sender.add_peer(receiver.address()).unwrap();
    Pair { sender, receiver, to_receiver, to_sender: Default::default() }
}

fn progress_for(pair: &mut Pair, duration: Duration) {
    let start_time = Instant::now();
    pair.progress_until(|_, _| start_time.elapsed() >= duration);
}

#[test]
fn first_send_outlasts_an_outage() {
    run_isolated(|| {
        let hosts = [(); 2].map(|()| NetworkNamespace::create());
        connect_front_link(&hosts);
        let mut pair = create_pair(&hosts);
        hosts[0].run_ip("link set front0 down");
        let send = pair.sender.send(pair.to_receiver, 1, b"hello").unwrap();
        progress_for(&mut pair, Duration::from_secs(2));
        assert!(!pair.sender.is_done(&send));
        hosts[0].run_ip("link set front0 up");
        pair.wait_sender(send).unwrap();
        assert_eq!(pair.receive(1), b"hello");
    });
}

#[test]
fn secondary_connection_survives_the_late_end_of_an_old_primary_connection() {
    run_isolated(|| {
        let hosts @ [a, b] = &[(); 2].map(|()| NetworkNamespace::create());
        connect_front_link(hosts);
        NetworkNamespace::connect_veth("back0", [(a, &["10.1.0.1/24"]), (b, &["10.1.0.2/24"])]);
        let mut pair = create_pair(hosts);
        pair.post_send(0, b"");
        let old_sender = pair.receive_into(Filter::ANY, Target::any_size()).unwrap().peer;
        let primary_device =
            pair.sender.choice(pair.to_receiver, MemoryType::Host).unwrap().chosen.unwrap().device;
        let (address, other_device) = if primary_device == "front0" {
            ("10.0.0.2/24", "back0")
        } else {
            ("10.1.0.2/24", "front0")
        };

        // The disconnect is lost until the address is back, so a connection on the other link can overtake it.
        b.run_ip(&format!("address del {address} dev {primary_device}"));
        a.enter();
        pair.sender.abort(pair.to_receiver);
        let overrides = Settings::default().with("net_devices", other_device);
        pair.to_receiver = pair.sender.add_peer_with(pair.receiver.address(), &overrides).unwrap();
        pair.post_send(1, b"before");
        progress_for(&mut pair, Duration::from_secs(1));
        b.run_ip(&format!("address add {address} dev {primary_device}"));
        a.enter();
        pair.progress_until(|_, receiver| receiver.check(old_sender).is_err());
        pair.progress_briefly();

        pair.post_send(2, b"after");
        assert_eq!([pair.receive(1), pair.receive(2)], [&b"before"[..], b"after"]);
    });
}
