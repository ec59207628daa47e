//! The protocols that move data over a connection's lanes. Each owns its state, its messages and its abort.
//!
//! - `selection`: which protocol runs for which operation, memory and length; `wire`: the messages of all of them.
//! - `rndv`: the rendezvous protocols of long messages. The eager protocol is in `tag::eager`.
//! - `rma`: puts, gets, batches, atomics and signals; `flush`: fences and flushes.

pub(crate) mod flush;
pub(crate) mod rma;
pub(crate) mod rndv;
pub(crate) mod selection;
pub(crate) mod wire;

use uct_core::OpError;

use crate::Peer;
use crate::engine::State;
use rndv::cooperative;
use wire::Control;

/// Passes a control message from the connection `peer` to its protocol. An invalid one ends the connection.
pub(crate) fn handle_control(state: &mut State, peer: Peer, control: Control) {
    let name = control.name();
    let connection = &mut state.connections[peer];
    let handled = match control {
        Control::ConnectAccept { .. } => None,
        Control::Credit(credits) => {
            connection.tx_credits.replenish(credits).map(|()| state.connections.schedule(peer))
        }
        Control::Backlog(has_backlog) => {
            connection.tx_credits.peer_has_backlog = has_backlog;
            state.connections.schedule(peer);
            Some(())
        }
        Control::Rts(header, rts) => rndv::handle_rts(state, peer, header, rts),
        Control::Rtr(range) => rndv::am::handle_rtr(state, peer, range),
        Control::PutRtr(range, key) => rndv::put::handle_rtr(state, peer, range, key),
        Control::StreamRtr { transfer, job_id } => {
            cooperative::sender::handle_stream_rtr(state, peer, transfer, job_id)
        }
        Control::StreamStart(job_id) => {
            cooperative::receiver::handle_stream_start(state, peer, job_id)
        }
        Control::CopyInvitation => cooperative::sender::handle_invitation(state, peer),
        Control::Atp { fragment, is_written } => {
            rndv::put::handle_atp(state, peer, fragment, is_written)
        }
        Control::Ats { transfer } => rndv::handle_ats(state, peer, transfer),
        Control::Reject { transfer, reason } => rndv::handle_reject(state, peer, transfer, reason),
        Control::Drain => {
            rndv::drain::handle_drain(state, peer);
            Some(())
        }
        Control::Disconnect { received_count } => {
            connection.delivery.peer_received_count = Some(received_count);
            Some(())
        }
        Control::OffersWithdrawn => {
            let failure = rndv::get::create_withdrawn_failure(connection);
            state.fail_connection(peer, failure);
            Some(())
        }
        Control::PutRequest { source, range } => rma::staged::serve_put(state, peer, source, range),
        Control::GetRequest { transfer, range } => {
            rma::staged::serve_get(state, peer, transfer, range)
        }
        Control::GetReady { transfer, source } => {
            rma::staged::handle_get_ready(state, peer, transfer, source)
        }
        Control::SignalRequest { transfer, range } => {
            rma::staged::serve_signal(state, peer, transfer, range)
        }
        Control::AccessRefused => {
            let reason = "the peer has refused a staged put, get or signal";
            let failure = connection.create_failure(OpError::AccessDenied, reason);
            state.fail_connection(peer, failure);
            Some(())
        }
    };
    if handled.is_none() {
        state.report_protocol_error(
            peer,
            format_args!("{name} message names no transfer in progress, or exceeds a limit"),
        );
    }
}
