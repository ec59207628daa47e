//! Detects eager messages that were sent after their receiver had ended the connection.
//!
//! An eager send completes when its transport accepts it, which can happen before this side has polled the disconnect.
//! The side that ends a connection therefore states how many messages have arrived, and its peer counts the rest as lost.

use super::{Peer, scheduler};
use crate::engine::Engine;
use crate::proto::wire::Control;
use crate::tag::MessageHeader;

/// The message counts of one connection's sending direction.
#[derive(Default)]
pub struct DeliveryState {
    /// The number of eager messages and RTS messages that the transport has accepted.
    sent_count: u64,
    /// The value of `sent_count` after the program's last eager message. The library's own messages are no loss.
    last_user_eager_count: u64,
    /// The count in the peer's `Disconnect` message.
    pub peer_received_count: Option<u64>,
}

impl DeliveryState {
    #[inline(always)]
    pub fn record_eager(&mut self, header: MessageHeader) {
        self.sent_count += 1;
        if header.context.is_user() {
            self.last_user_eager_count = self.sent_count;
        }
    }

    pub fn record_rts(&mut self) {
        self.sent_count += 1;
    }

    /// Returns the number of messages that the peer needs in order to have the program's eager ones so far.
    pub fn get_user_message_count(&self) -> u64 {
        self.last_user_eager_count
    }

    /// Returns whether all of the connection's `operation_count` operations are messages that the peer has confirmed.
    pub fn are_all_confirmed(&self, operation_count: u64) -> bool {
        self.peer_received_count == Some(self.sent_count) && operation_count <= self.sent_count
    }

    /// Returns how many messages, up to the program's last eager one, the peer is known not to have received.
    pub fn count_undelivered(&self) -> u64 {
        self.peer_received_count.map_or(0, |count| self.last_user_eager_count.saturating_sub(count))
    }
}

/// Sends a `Disconnect` message on a connection that this side is ending, if its transport has room.
pub fn send_disconnect(engine: &mut Engine, peer: Peer) {
    let connection = &engine.state.connections[peer];
    // Arrivals are counted in the primary connection, where those of secondary ones can only hide a loss.
    if connection.is_open() && connection.primary == peer {
        let control = Control::Disconnect { received_count: connection.counters.messages_received };
        let interface = connection.lanes.message_endpoint().interface;
        _ = scheduler::send_control(engine, peer, &control);
        engine.interfaces[interface].uncork();
    }
}
