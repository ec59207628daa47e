//! Two hosts that share only link-local IPv6 addresses, which every text form must carry with their scope.

use uct::bootstrap::{Bootstrap, UniqueId};
use uct::{Connector, Filter, Listener, Settings};
use uct_test_support::{NetworkNamespace, TIMEOUT, assert_contains, run_isolated};

use crate::fixture::{create_worker, join_and_verify, loopback_settings, run_threads};

/// Creates two hosts on the link `wire`. The second host's first link reaches nobody, so `wire` has another index there.
fn create_hosts() -> [NetworkNamespace; 2] {
    let hosts = [(); 2].map(|()| NetworkNamespace::create());
    hosts[1].add_isolated_link("other", "fe80::9/64");
    NetworkNamespace::connect_veth(
        "wire",
        [(&hosts[0], &["fe80::1/64"]), (&hosts[1], &["fe80::2/64"])],
    );
    hosts
}

fn create_settings() -> Settings {
    loopback_settings().with("tls", "tcp").with("net_devices", "wire,other")
}

#[test]
fn ranks_join_by_every_text_form_of_an_id() {
    run_isolated(|| {
        let (hosts, directory) = (create_hosts(), tempfile::tempdir().unwrap());
        hosts[0].enter();
        let created_id = UniqueId::create(&create_settings()).unwrap().to_string();
        assert_contains(&created_id, &["@[fe80::1%"]);
        for (name, value) in [
            ("bootstrap_id", created_id),
            ("bootstrap_id", "secret@[fe80::1%wire]:5000".into()),
            ("bootstrap_file", directory.path().join("job").display().to_string()),
        ] {
            run_threads(2, |rank| {
                hosts[rank].enter();
                join_and_verify(
                    Bootstrap::new().rank(rank, 2),
                    create_settings().with(name, &value),
                )
                .unwrap();
            });
        }
    });
}

#[test]
fn client_connects_to_the_printed_address_of_a_listener() {
    run_isolated(|| {
        let hosts = create_hosts();
        hosts[0].enter();
        let mut server = create_worker(create_settings());
        let listener = Listener::bind(&server, "[fe80::1%wire]:0", "secret").unwrap();
        let address = listener.addresses()[0].to_string();
        assert_contains(&address, &["[fe80::1%"]);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                hosts[1].enter();
                let mut client = create_worker(create_settings());
                let connector = Connector::new(client.context(), &address, "secret", Some(TIMEOUT));
                let peer = connector.unwrap().wait(&mut client).unwrap();
                client.send_and_wait(peer, 1, b"hello", Some(TIMEOUT)).unwrap();
            });
            let mut message = [0; 5];
            server.receive_and_wait(Filter::tag(1), &mut message, Some(TIMEOUT)).unwrap();
            assert_eq!(&message, b"hello");
        });
    });
}
