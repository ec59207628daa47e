//! Tests of how the provider handles rejected firmware commands, error CQEs and link failures.

use uct_core::OpError;
use uct_test_support::{assert_contains, assert_error, connect_nodes, progress_until};

use super::{Case, DC, RC};
use crate::fixture::{assert_received, open_pair, send_and_verify_messages, try_open, try_send};
use crate::mock_hca::set_link_up;

pub fn list_cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for transport in [RC, DC] {
        let dct_command = (transport == DC).then_some(("CREATE_DCT", 0x710));
        for (command, opcode) in [
            ("CREATE_CQ", 0x400),
            ("CREATE_RMP", 0x90c),
            ("CREATE_QP", 0x500),
            ("RST2INIT_QP", 0x502),
            ("INIT2RTR_QP", 0x503),
            ("RTR2RTS_QP", 0x504),
        ]
        .into_iter()
        .chain(dct_command)
        {
            let name = format!("faults::{transport}::rejected_command::{command}");
            cases.push(Case::new(name, format!("refuse={opcode}@2"), move || {
                check_rejected_command(transport, command)
            }));
        }
        for (syndrome, error, expected) in [
            ("0x04", OpError::Device, "not registered"),
            ("0x13", OpError::AccessDenied, "remote access error"),
            ("0x15", OpError::PeerLost, "does not answer"),
            ("0x7f", OpError::Device, "reported an error"),
        ] {
            let name = format!("faults::{transport}::syndrome::{syndrome}");
            cases.push(Case::new(name, format!("syndrome={syndrome}@60"), move || {
                assert_contains(check_error_cqe(transport, error), &[expected, syndrome]);
            }));
        }
        for (command, opcode) in [("2ERR_QP", 0x507), ("2RST_QP", 0x50a)] {
            let name = format!("faults::{transport}::rejected_command::{command}");
            cases.push(Case::new(name, format!("syndrome=0x13@60,refuse={opcode}"), move || {
                check_error_cqe(transport, OpError::AccessDenied);
            }));
        }
        cases.push(Case::new(format!("faults::{transport}::link_flap"), "", move || {
            check_link_flap(transport)
        }));
    }
    cases.push(Case::new("faults::rejected_command::QUERY_HCA_CAP", "refuse=0x100", || {
        let result = try_open(RC, &[("ib_mlx5_dv", "no")]);
        assert_error(result, &["QUERY_HCA_CAP", "bad parameter", "left to rc_verbs"]);
    }));
    cases
}

/// The firmware rejects the third `command`, which belongs to the second connection. On DC, it belongs to the only DCI
/// of a new interface. The first connection and later ones must work.
fn check_rejected_command(transport: &str, command: &str) {
    let [mut client, mut server] = open_pair(transport, &[]);
    let first_connection = connect_nodes(&mut client, &mut server).unwrap();
    let mut connect_new_node = || connect_nodes(&mut try_open(transport, &[])?, &mut client);
    let expected = [command, "firmware command failed: bad parameter", "syndrome 0x5e1ec7"];
    assert_error(connect_new_node(), &expected);
    connect_new_node().unwrap();
    send_and_verify_messages(&mut client, &mut server, first_connection, 200);
}

/// Sends on one of two endpoints until it fails, and returns the reason of its `Closed` event.
fn check_error_cqe(transport: &str, expected: OpError) -> String {
    let [mut client, mut server] =
        open_pair(transport, &[("ib_mlx5_dc_initiators", "1"), ("ib_keepalive", "0")]);
    let [failing, surviving] = [(); 2].map(|()| connect_nodes(&mut client, &mut server).unwrap());
    let mut sent_count = 0;
    progress_until([&mut client, &mut server], |[client, _]| {
        while try_send(client, failing[0], sent_count) {
            sent_count += 1;
        }
        !client.log.closed.is_empty()
    });
    // The server detects the failure too, on RC only when it sends. No message after the failed one may arrive.
    progress_until([&mut client, &mut server], |[_, server]| {
        let _ = transport == RC && try_send(server, failing[1], 0);
        !server.log.closed.is_empty()
    });
    assert_received(&server, failing[1], server.log.messages.len() as u64);
    send_and_verify_messages(&mut client, &mut server, surviving, 300);
    let [closed] = &client.log.closed[..] else { panic!("{:?}", client.log.closed) };
    assert_eq!((closed.endpoint, closed.error, server.log.closed.len()), (failing[0], expected, 1));
    closed.reason.clone()
}

fn check_link_flap(transport: &str) {
    let [mut client, mut server] = open_pair(transport, &[("ib_keepalive", "0")]);
    connect_nodes(&mut client, &mut server).unwrap();
    set_link_up(false);
    progress_until([&mut client, &mut server], |nodes| {
        nodes.iter().all(|node| !node.log.closed.is_empty())
    });
    assert_contains(&client.log.closed[0].reason, &["the link went down"]);
    set_link_up(true);
    // The mock HCA detects the restored link asynchronously, so the first connects may fail.
    progress_until([&mut client, &mut server], |[client, server]| {
        let (endpoint, offer) = client.interface().connect(&server.address()).unwrap();
        if let Some(offer) = offer {
            client
                .interface()
                .finish(endpoint, &server.interface().accept(&offer).unwrap().1)
                .unwrap();
        }
        progress_until([client, server], |[client, _]| {
            client.log.connected.contains(&endpoint) || client.log.is_closed(endpoint)
        });
        client.log.connected.contains(&endpoint)
    });
    // Otherwise a late `Accepted` event would be attributed to the next connection.
    progress_until([&mut client, &mut server], |[_, server]| !server.log.open.is_empty());
    let connection = connect_nodes(&mut client, &mut server).unwrap();
    send_and_verify_messages(&mut client, &mut server, connection, 300);
}
