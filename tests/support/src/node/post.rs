//! Posts operations on the interfaces of a test [`Node`], and waits for their completions and for messages.

use uct_core::{Endpoint, Memory, OpError, PostError, Poster, RemoteKey};

use super::{Completion, Message, Node};
use crate::assert_bytes;

impl Node {
    /// Calls `post`, and again after each `Writable` event while it returns `WouldBlock`. Returns its last result.
    #[track_caller]
    pub fn retry_while_blocked<T>(
        &mut self,
        endpoint: Endpoint,
        mut post: impl FnMut(&mut Poster) -> Result<T, OpError>,
    ) -> Result<T, OpError> {
        loop {
            match post(self.poster(endpoint)) {
                Err(OpError::WouldBlock) => self.log.blocked.insert(endpoint),
                result => return result,
            };
            self.wait_until("`Writable`", |node| !node.log.blocked.contains(&endpoint));
        }
    }

    /// Posts an operation that has no completion event, retrying while the endpoint is blocked.
    #[track_caller]
    pub fn post_untracked(
        &mut self,
        endpoint: Endpoint,
        post: impl FnMut(&mut Poster) -> Result<(), OpError>,
    ) {
        self.retry_while_blocked(endpoint, post).unwrap();
    }

    /// Calls `post` once with a new token, and returns the token if the operation is accepted.
    pub fn try_post<E: Into<OpError>>(
        &mut self,
        endpoint: Endpoint,
        post: impl FnOnce(&mut Poster, u64) -> Result<(), E>,
    ) -> Result<u64, OpError> {
        let token = self.log.next_token();
        post(self.poster(endpoint), token).map_err(Into::into)?;
        self.log.pending.insert(token, endpoint);
        Ok(token)
    }

    /// Posts an operation with a new token, retrying while the endpoint is blocked, and returns the token.
    #[track_caller]
    pub fn post<E: Into<OpError>>(
        &mut self,
        endpoint: Endpoint,
        mut post: impl FnMut(&mut Poster, u64) -> Result<(), E>,
    ) -> u64 {
        let token = self.log.next_token();
        self.post_untracked(endpoint, |poster| post(poster, token).map_err(Into::into));
        self.log.pending.insert(token, endpoint);
        token
    }

    /// Like [`Self::post`], for an operation that takes ownership of `memory`. Each refusal must return the buffer.
    #[track_caller]
    pub fn post_owned(
        &mut self,
        endpoint: Endpoint,
        memory: impl Into<Memory<'static>>,
        mut post: impl FnMut(&mut Poster, Memory<'static>, u64) -> Result<(), PostError>,
    ) -> u64 {
        let mut memory = Some(memory.into());
        self.post(endpoint, |poster, token| {
            post(poster, memory.take().unwrap(), token).map_err(|refused| {
                memory = Some(refused.buffer.expect("a refused post returns its buffer").into());
                refused.error
            })
        })
    }

    /// Waits for the completion of the operation with `token`, whether it succeeds or fails.
    #[track_caller]
    pub fn wait_completion(&mut self, token: u64) -> Completion {
        self.wait_until("a completion", |node| node.log.completions.contains_key(&token));
        self.log.completions.remove(&token).unwrap()
    }

    /// Waits for the completion of the operation with `token`, and asserts that it succeeded.
    #[track_caller]
    pub fn wait_success(&mut self, token: u64) -> Completion {
        let completion = self.wait_completion(token);
        let Completion { result, quarantined, .. } = &completion;
        assert!(
            result.is_ok() && !quarantined,
            "operation failed: token={token}, result={result:?}, quarantined={quarantined}"
        );
        completion
    }

    /// Waits for all pending operations, and asserts that every unconsumed completion is `Ok(0)`.
    #[track_caller]
    pub fn wait_all(&mut self) {
        self.wait_until("all completions", |node| node.log.pending.is_empty());
        for (token, completion) in self.log.completions.drain() {
            assert_eq!(completion.result, Ok(0), "token={token}");
        }
    }

    /// Flushes `endpoint`, and waits for the flush to succeed.
    #[track_caller]
    pub fn flush(&mut self, endpoint: Endpoint) {
        let token = self.post(endpoint, |poster, token| poster.flush(endpoint, None, token));
        self.wait_success(token);
    }

    /// Sends an active message, retrying while the endpoint is blocked.
    #[track_caller]
    pub fn send(&mut self, endpoint: Endpoint, id: u8, bytes: &[u8]) {
        self.post_untracked(endpoint, |poster| poster.send(endpoint, id, bytes));
    }

    /// Waits for the next message on any endpoint.
    #[track_caller]
    pub fn recv_message(&mut self) -> Message {
        self.wait_until("a message", |node| !node.log.messages.is_empty());
        self.log.messages.pop_front().unwrap()
    }

    /// Waits for the next message, and asserts that it is this active message.
    #[track_caller]
    pub fn expect_message(&mut self, endpoint: Endpoint, id: u8, bytes: &[u8]) {
        let message = self.recv_message();
        assert_eq!((message.endpoint, message.id, message.payload_token), (endpoint, id, None));
        assert_bytes(&message.bytes, bytes, "a message");
    }

    /// Unpacks a remote key, and waits if that needs a reply from the peer.
    #[track_caller]
    pub fn try_unpack(&mut self, endpoint: Endpoint, key: &[u8]) -> uct_core::Result<RemoteKey> {
        let unpack = |poster: &mut Poster| {
            poster.unpack(endpoint, key).transpose().ok_or(OpError::WouldBlock)
        };
        self.retry_while_blocked(endpoint, unpack).unwrap()
    }

    /// Like [`Self::try_unpack`], for a key that must be valid.
    #[track_caller]
    pub fn unpack(&mut self, endpoint: Endpoint, key: &[u8]) -> RemoteKey {
        self.try_unpack(endpoint, key).unwrap()
    }
}
