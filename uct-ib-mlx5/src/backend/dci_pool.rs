//! The send queues of a DC interface, as a pool of DC initiators (DCIs).
//!
//! An endpoint keeps its DCI until another endpoint needs one, and releases it only after all its
//! requests have completed. That keeps an endpoint's requests in order, and ensures that a DCI in the
//! error state holds the requests of only one endpoint.

use ucs::Result;

use super::QueueSet;
use super::send_queue::SendQueue;
use crate::ring::is_retry_exceeded;

/// The number of WQEBBs that an endpoint may post on a DCI while other endpoints are waiting.
const WQEBB_QUOTA: u32 = 32;
/// The number of searches for a free DCI that skip a DCI which is assigned but not yet used.
const RESERVATION_SEARCHES: u8 = 16;

/// The owner and the condition of a DCI.
#[derive(Default)]
pub struct DciState {
    /// The connection id of the endpoint that the DCI is assigned to.
    pub owner: Option<u64>,
    /// The producer index at the time of the assignment.
    assigned_index: u32,
    /// The producer index at the last time that all WQEs had completed.
    idle_index: u32,
    /// The number of searches for which an unused assignment remains reserved.
    reservation_count: u8,
    /// The DCI is in the error state, and is not reset until its owner has been stopped, because a
    /// later request of that owner could otherwise arrive without its predecessors.
    has_error: bool,
    /// The owner has been stopped, or there is no owner.
    is_released: bool,
    /// The error was a transport retry timeout.
    pub peer_is_unresponsive: bool,
    /// The connection id whose disconnect message is the last request of this assignment.
    pub disconnecting_id: Option<u64>,
}

impl SendQueue<DciState> {
    /// Whether all WQEs have completed.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.ring.producer_index() == self.state.idle_index
    }

    /// Whether the DCI can be reassigned, apart from a reservation.
    pub fn is_available(&self) -> bool {
        self.is_idle() && !self.state.has_error
    }

    #[inline(always)]
    fn record_completion(&mut self, wqe_counter: u16) {
        if self.ring.is_last_wqe(wqe_counter) {
            self.state.idle_index = self.ring.producer_index();
        }
    }

    /// Returns the number of WQEBBs that have been posted since the assignment.
    fn used_wqebb_count(&self) -> u32 {
        self.ring.producer_index().wrapping_sub(self.state.assigned_index)
    }

    pub fn has_quota(&self) -> bool {
        self.used_wqebb_count() < WQEBB_QUOTA
    }

    /// Assigns the DCI to the endpoint `owner`. Without an owner, the DCI is free, or is about to send
    /// the disconnect message of a stopped endpoint.
    pub fn assign_owner(&mut self, owner: Option<u64>) {
        let state = &mut self.state;
        (state.owner, state.is_released, state.disconnecting_id) = (owner, owner.is_none(), None);
        state.assigned_index = self.ring.producer_index();
        state.reservation_count = RESERVATION_SEARCHES;
    }
}

impl QueueSet<DciState> {
    /// Creates a DCI and moves it to RTS.
    pub fn create_dci(&mut self) -> Result<()> {
        let index = self.create_send_queue()?;
        let result = self.factory.move_to_rts(&self.send_queues[index].qp, None);
        result.inspect_err(|_| self.destroy_send_queue(index))
    }

    /// Searches round-robin for a DCI that can be reassigned, starting after `cursor`. On success,
    /// `cursor` is the returned index.
    pub fn find_free_dci(&mut self, cursor: &mut usize) -> Option<usize> {
        let capacity = self.send_queues.capacity();
        (0..capacity).find_map(|_| {
            *cursor = if *cursor + 1 < capacity { *cursor + 1 } else { 0 };
            let dci = self.send_queues.get_mut(*cursor).filter(|dci| dci.is_available())?;
            let is_reserved = dci.state.owner.is_some()
                && dci.used_wqebb_count() == 0
                && dci.state.reservation_count > 0;
            dci.state.reservation_count -= u8::from(is_reserved);
            (!is_reserved).then_some(*cursor)
        })
    }

    /// Yields the connection ids whose disconnect messages are in flight.
    pub fn disconnects_in_flight(&self) -> impl Iterator<Item = u64> {
        let dcis = self.send_queues.iter();
        dcis.filter_map(|(_, dci)| dci.state.disconnecting_id.filter(|_| !dci.is_idle()))
    }

    /// Consumes the leading CQEs that only report the progress of the selected DCI, as most CQEs do.
    /// Returns whether another kind of CQE follows.
    #[inline(always)]
    pub fn consume_progress_cqes(&mut self) -> bool {
        while let Some(cqe) = self.cq_ring.peek_cqe() {
            let Some(dci) = self.send_queues.get_mut(self.selected_index) else { return true };
            let wqe_counter = cqe.wqe_counter();
            if cqe.qpn() != dci.qp.layout.queue_number
                || !cqe.is_send_success()
                || dci.state.has_error
                || dci.has_wr_id(wqe_counter)
            {
                return true;
            }
            dci.record_completion(wqe_counter);
            self.cq_ring.release_cqe();
        }
        false
    }

    /// Handles a send CQE of the DCI at `index`, and returns the connection id of its owner.
    #[inline]
    pub fn handle_dci_completion(
        &mut self,
        index: usize,
        wqe_counter: u16,
        status: u32,
    ) -> Option<u64> {
        let dci = &mut self.send_queues[index];
        let owner = dci.state.owner;
        dci.record_completion(wqe_counter);
        if status != 0 {
            dci.state.has_error = true;
            dci.state.peer_is_unresponsive |= is_retry_exceeded(status);
        }
        if dci.state.has_error {
            self.try_reset_dci(index);
        }
        owner
    }

    /// Takes the DCI at `index` from its stopped owner, and flushes the owner's outstanding requests.
    pub fn release_dci(&mut self, index: usize) {
        let dci = &mut self.send_queues[index];
        if dci.is_available() {
            return dci.assign_owner(None);
        }
        dci.state.is_released = true;
        if std::mem::replace(&mut dci.state.has_error, true) {
            self.try_reset_dci(index);
        } else {
            let result = self.factory.move_to_error(&dci.qp);
            self.replace_dci_on_error(result, index);
        }
    }

    /// Returns a DCI in the error state to RTS, once it is flushed and its owner has released it.
    #[cold]
    fn try_reset_dci(&mut self, index: usize) {
        let (factory, dci) = (&self.factory, &mut self.send_queues[index]);
        if dci.state.is_released && dci.is_idle() {
            let result = factory.move_to_reset(&dci.qp).and_then(|()| {
                dci.reset_state();
                factory.move_to_rts(&dci.qp, None)
            });
            self.replace_dci_on_error(result, index);
        }
    }

    /// Destroys the DCI at `index` and creates another, if its state transition has failed.
    fn replace_dci_on_error(&mut self, transition: Result<()>, index: usize) {
        let Err(error) = transition else { return };
        tracing::info!(%error, "replacing a DCI whose state transition failed");
        self.destroy_send_queue(index);
        if let Err(error) = self.create_dci() {
            tracing::warn!(
                "dc_mlx5 on {}: cannot replace a failed DC initiator, so {} remain: {error}",
                self.factory.config.port,
                self.send_queues.len()
            );
        }
    }
}
