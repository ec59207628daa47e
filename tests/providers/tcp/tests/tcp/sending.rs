//! Coalescing of sends, and fairness between connections.

use uct_test_support::{Node, progress_until};

use crate::fixture::{connect_and_check, open_loopback, try_send, wait_first_close};

#[test]
fn first_post_is_sent_at_once_and_later_posts_are_coalesced() {
    let flush_calls: [fn(&mut Node); 3] = [
        |client| client.interface().uncork(),
        |client| _ = client.progress(),
        |client| _ = client.interface().arm(),
    ];
    for flush_call in flush_calls {
        let (mut client, mut server) = (open_loopback(&[]), open_loopback(&[]));
        connect_and_check(&mut client, &mut server);
        try_send(&mut client, b"first").unwrap();
        let endpoint = client.log.open[0];
        assert!(client.interface().is_sent(endpoint));
        try_send(&mut client, b"second").unwrap();
        assert!(!client.interface().is_sent(endpoint));
        flush_call(&mut client);
        assert!(client.interface().is_sent(endpoint));
        server.sleep_until("the messages", |server| server.log.messages.len() == 2);
        assert_eq!(server.log.take_message_bytes(), [&b"first"[..], b"second"]);
    }
}

#[test]
fn coalesced_posts_are_sent_at_the_size_threshold() {
    let (mut client, mut server) = (open_loopback(&[]), open_loopback(&[]));
    connect_and_check(&mut client, &mut server);
    // The timer thread does not write corked posts.
    client.interface().cork();
    (0..70).for_each(|_| try_send(&mut client, &[0; 1024]).unwrap());
    server.sleep_until("the messages", |server| server.log.messages.len() > 1);
}

#[test]
fn busy_polled_connection_starves_no_other_and_still_wakes() {
    let [mut server, mut active_client, mut idle_client] = [(); 3].map(|()| open_loopback(&[]));
    connect_and_check(&mut active_client, &mut server);
    // Repeated messages make the server busy-poll the connection instead of waiting in epoll.
    let start_busy_polling = |active_client: &mut Node, server: &mut Node| {
        for _ in 0..40 {
            try_send(active_client, b"active").unwrap();
            progress_until([active_client, server], |[_, server]| !server.log.messages.is_empty());
            server.log.messages.clear();
        }
    };
    start_busy_polling(&mut active_client, &mut server);
    connect_and_check(&mut idle_client, &mut server);
    start_busy_polling(&mut active_client, &mut server);
    try_send(&mut idle_client, b"idle").unwrap();
    progress_until([&mut server], |[server]| !server.log.messages.is_empty());
    assert_eq!(server.log.take_message_bytes(), [b"idle"]);
    start_busy_polling(&mut active_client, &mut server);
    try_send(&mut active_client, b"wake").unwrap();
    server.sleep_until("the messages", |server| !server.log.messages.is_empty());
    assert_eq!(server.log.take_message_bytes(), [b"wake"]);
}

#[test]
fn messages_sent_before_close_survive_a_connection_reset() {
    let (mut client, mut server) = (open_loopback(&[]), open_loopback(&[]));
    connect_and_check(&mut client, &mut server);
    for _ in 0..400 {
        try_send(&mut client, &[1; 1000]).unwrap();
        client.interface().uncork();
    }
    drop(client);
    std::thread::sleep(std::time::Duration::from_millis(500));
    try_send(&mut server, b"this resets the connection").unwrap();
    wait_first_close(&mut server);
    assert_eq!(server.log.messages.len(), 400);
}
