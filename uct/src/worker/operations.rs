//! The worker's posting calls.

use std::time::Duration;

use uct_core::{Atomic, Direction, OpError};

use super::Worker;
use crate::connection::{Operation, scheduler};
use crate::memory::{Backing, LocalBuffer};
use crate::progress::wait::{self, AbortOnUnwind};
use crate::proto::flush;
use crate::proto::rma::direct;
use crate::request::Kind;
use crate::tag::{MessageHeader, TagContext, receive, send};
use crate::{
    ActiveMessage, Batch, Done, Driver, Envelope, Failure, Filter, Message, Peer, Remote, Request,
    SendOptions, Source, Target, progress,
};

impl Worker {
    /// Sends a message of any length. Messages to one peer are matched in the order sent.
    ///
    /// It is done when the source can be reused and the message needs no further call. An eager message needs no
    /// receive for that; a rendezvous message waits for its receive, or for a [`flush`](Self::flush).
    #[inline(always)]
    #[doc(alias = "isend", alias = "tag_send")]
    pub fn send<'a>(
        &mut self,
        peer: Peer,
        tag: u64,
        source: impl Into<Source<'a>>,
    ) -> Result<Request, Failure> {
        self.send_in_context(TagContext::DEFAULT, peer, tag, source)
    }

    /// As [`send`](Self::send), with a tag context, immediate data or synchronous completion.
    #[inline(always)]
    pub fn send_with<'a>(
        &mut self,
        peer: Peer,
        tag: u64,
        source: impl Into<Source<'a>>,
        options: SendOptions,
    ) -> Result<Request, Failure> {
        let header = MessageHeader {
            tag,
            immediate: options.immediate,
            context: TagContext(options.context.into()),
        };
        send::post_send(&mut self.engine, peer, header, options.synchronous, source.into().0)
    }

    #[inline(always)]
    pub(crate) fn send_in_context<'a>(
        &mut self,
        context: TagContext,
        peer: Peer,
        tag: u64,
        source: impl Into<Source<'a>>,
    ) -> Result<Request, Failure> {
        send::post_send(
            &mut self.engine,
            peer,
            MessageHeader::new(context, tag),
            false,
            source.into().0,
        )
    }

    /// Sends `bytes` in place, and waits until that is done. It first waits for [room](Self::has_room).
    ///
    /// After a timeout the send is [withdrawn](Self::withdraw): it has had no effect, unless the failure says that it
    /// [is in progress](Failure::is_in_progress).
    #[inline]
    pub fn send_and_wait(
        &mut self,
        peer: Peer,
        tag: u64,
        bytes: &[u8],
        mut timeout: Option<Duration>,
    ) -> Result<(), Failure> {
        loop {
            let guard = AbortOnUnwind;
            let source =
                LocalBuffer::on_host(bytes.as_ptr() as usize, bytes.len(), Backing::Caller);
            let posted = self.send(peer, tag, Source(source));
            std::mem::forget(guard);
            match posted {
                Err(failure) if failure.code() == OpError::WouldBlock => {
                    self.post_when_writable(peer, &mut timeout, |_| {})?
                }
                posted => return wait::wait_borrowed(self, posted?, timeout).map(drop),
            }
        }
    }

    /// Returns whether another operation for `peer` is accepted. If not, `UCT_MAX_PENDING` operations are waiting, and
    /// posts fail with [`OpError::WouldBlock`].
    pub fn has_room(&self, peer: Peer) -> bool {
        self.engine.state.connections.get(peer).is_none_or(|connection| connection.has_room())
    }

    /// Receives the first message that `filter` accepts, into the start of `target`. Receives match in the order
    /// posted.
    ///
    /// If `target` is too short and the filter does not [truncate](Filter::truncate), the receive fails. The message
    /// stays for a receive that it fits, and fails no other.
    #[inline(always)]
    #[doc(alias = "irecv", alias = "tag_recv")]
    pub fn receive<'a>(
        &mut self,
        filter: impl Into<Filter>,
        target: impl Into<Target<'a>>,
    ) -> Result<Request, Failure> {
        receive::post_receive(&mut self.engine, filter.into(), target.into().0)
    }

    /// Receives into `buffer`, and waits until that is done. After a timeout the receive is
    /// [withdrawn](Self::withdraw), so no message has been consumed.
    #[inline]
    pub fn receive_and_wait(
        &mut self,
        filter: impl Into<Filter>,
        buffer: &mut [u8],
        timeout: Option<Duration>,
    ) -> Result<Envelope, Failure> {
        let (filter, guard) = (filter.into(), AbortOnUnwind);
        let posted = self.receive(
            filter,
            Target(LocalBuffer::on_host(
                buffer.as_mut_ptr() as usize,
                buffer.len(),
                Backing::Caller,
            )),
        );
        std::mem::forget(guard);
        let Done { peer, tag, len, immediate, .. } = wait::wait_borrowed(self, posted?, timeout)?;
        Ok(Envelope { peer, tag, len, immediate })
    }

    /// Describes the message that a receive of any size with `filter` would take now, if one has arrived. It makes no
    /// progress, and fails if none can arrive because the filter's peer has ended.
    pub fn probe(&mut self, filter: impl Into<Filter>) -> Result<Option<Envelope>, Failure> {
        let message = receive::probe(&mut self.engine, filter.into())?;
        Ok(message.map(|index| self.engine.state.requests[index].envelope()))
    }

    /// As [`probe`](Self::probe), and removes the message from the unexpected queue, so that only
    /// [`receive_claimed`](Self::receive_claimed) can receive it.
    #[doc(alias = "mprobe")]
    pub fn claim(&mut self, filter: impl Into<Filter>) -> Result<Option<Message>, Failure> {
        receive::claim(&mut self.engine, filter.into())
    }

    /// Receives a [claimed](Self::claim) message. If `target` is too short and the claiming filter did not truncate,
    /// the receive fails and the message returns to the unexpected queue.
    #[doc(alias = "mrecv")]
    pub fn receive_claimed<'a>(
        &mut self,
        message: Message,
        target: impl Into<Target<'a>>,
    ) -> Result<Request, Failure> {
        receive::receive_claimed(&mut self.engine, message, target.into().0)
    }

    /// Sends an active message of any length to the [handler](Self::set_handler) `id` of `peer`. It completes as a
    /// [`send`](Self::send) does. The messages from one peer to one handler are handled in the order sent.
    #[inline(always)]
    #[doc(alias = "am_send")]
    pub fn send_active<'a>(
        &mut self,
        peer: Peer,
        id: u16,
        immediate: u64,
        source: impl Into<Source<'a>>,
    ) -> Result<Request, Failure> {
        let header =
            MessageHeader { tag: id.into(), immediate, context: TagContext::ACTIVE_MESSAGE };
        send::post_send(&mut self.engine, peer, header, false, source.into().0)
    }

    /// Sets the handler of the active messages for `id`. Messages that arrive with no handler wait for one.
    ///
    /// Handlers run inside [`progress`](Self::progress) and the waits, one at a time, and may use the worker. A wait
    /// inside a handler runs no other handler.
    pub fn set_handler(
        &mut self,
        id: u16,
        handler: impl FnMut(&mut Worker, ActiveMessage<'_>) + Send + 'static,
    ) {
        self.handlers.insert(id, Box::new(handler));
    }

    /// Removes the handler for `id`. No message is lost.
    pub fn remove_handler(&mut self, id: u16) {
        if let Some(receive) = self.handlers.remove(id) {
            self.withdraw(receive);
        }
    }

    /// Writes `source` into a peer's region. It is done when the source can be reused. The data is at the peer after a
    /// [`flush`](Self::flush), and before a later [`signal`](Self::signal).
    #[inline]
    pub fn put<'a>(
        &mut self,
        source: impl Into<Source<'a>>,
        to: Remote<'_>,
    ) -> Result<Request, Failure> {
        direct::post_transfer(&mut self.engine, Direction::Put, source.into().0, to)
    }

    /// Posts a [`put`](Self::put) and a [`signal`](Self::signal). Both are accepted, or neither.
    #[inline]
    pub fn put_signal<'a>(
        &mut self,
        source: impl Into<Source<'a>>,
        to: Remote<'_>,
        counter: Remote<'_>,
    ) -> Result<Request, Failure> {
        direct::post_put(&mut self.engine, source.into().0, to, Some(counter))
    }

    /// Adds 1 to a [signal](uct_core::Region::signal), once the data of all earlier puts to that peer has arrived. A
    /// signal is an aligned 64-bit counter that only this connection writes. It needs
    /// [`Access::REMOTE_ATOMIC`](crate::Access::REMOTE_ATOMIC).
    #[inline]
    pub fn signal(&mut self, counter: Remote<'_>) -> Result<Request, Failure> {
        self.put_signal(&[0; 0], counter, counter)
    }

    /// Fills `target` from a peer's region.
    #[inline]
    pub fn get<'a>(
        &mut self,
        target: impl Into<Target<'a>>,
        from: Remote<'_>,
    ) -> Result<Request, Failure> {
        direct::post_transfer(&mut self.engine, Direction::Get, target.into().0, from)
    }

    /// Applies an atomic to a word of host memory. It is atomic against all others that come by the same transport.
    #[inline]
    pub fn atomic(&mut self, at: Remote<'_>, atomic: Atomic) -> Result<Request, Failure> {
        direct::post_atomic(&mut self.engine, at, atomic)
    }

    /// As [`atomic`](Self::atomic), and returns the previous value in [`Done::value`].
    #[inline]
    pub fn fetch(&mut self, at: Remote<'_>, atomic: Atomic) -> Result<Request, Failure> {
        direct::post_fetch(&mut self.engine, at, atomic)
    }

    /// Posts a batch. It is done when the sources of its puts can be reused, or the data of its gets has arrived.
    pub fn post(&mut self, batch: &Batch) -> Result<Request, Failure> {
        direct::post_batch(&mut self.engine, batch)
    }

    /// Makes later operations for `peer`, messages included, take effect after the earlier puts, gets and atomics.
    pub fn fence(&mut self, peer: Peer) -> Result<Request, Failure> {
        scheduler::submit(
            &mut self.engine,
            peer,
            (Kind::Other, 0),
            LocalBuffer::default(),
            Operation::Fence,
        )
    }

    /// Is done when all earlier puts, gets, atomics and signals for `peer` have taken effect, and all earlier sends
    /// will arrive even if this process ends.
    ///
    /// The peer takes rendezvous messages that no receive has matched as unexpected ones, within its
    /// `UCT_UNEXPECTED_LIMIT`. Past that, and for a synchronous send, the flush waits for the receive. Later operations
    /// do not wait for the flush.
    pub fn flush(&mut self, peer: Peer) -> Result<Request, Failure> {
        flush::post_flush(&mut self.engine, peer, true)
    }

    /// As [`flush`](Self::flush), for puts, gets, atomics and signals alone. It never waits for a receive.
    pub fn flush_rma(&mut self, peer: Peer) -> Result<Request, Failure> {
        flush::post_flush(&mut self.engine, peer, false)
    }

    /// As [`flush`](Self::flush), for every peer. It fails once for each peer that has ended since its last flush and
    /// may have missed an operation.
    pub fn flush_all(&mut self) -> Result<Request, Failure> {
        Ok(flush::post_flush_all(&mut self.engine))
    }

    /// Lets the posts that `post` makes share a doorbell or system call.
    pub fn group<R>(&mut self, post: impl FnOnce(&mut Self) -> R) -> R {
        self.start_group();
        let result = post(self);
        self.end_group();
        result
    }

    /// Holds posts back until [`end_group`](Self::end_group), or until this worker waits or makes progress.
    pub fn start_group(&mut self) {
        self.engine.state.is_grouping = true;
        self.engine.interfaces.cork_all();
    }

    /// Sends the posts that have been held back.
    #[inline]
    pub fn end_group(&mut self) {
        progress::end_group(&mut self.engine);
    }
}
