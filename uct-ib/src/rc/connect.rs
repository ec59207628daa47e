//! Connection establishment: creates an endpoint's QP, and connects that QP to the peer.
//!
//! RC exchanges endpoint addresses (QPN, PSN and port address) out of band, as
//! `uct_ep_connect_to_ep` does. The active end's address is the *offer*, and the passive end's is
//! the *answer*. The passive end reaches RTS first, but must not send until the active end has
//! processed the answer. So the active end sends first, and each end is connected when its first
//! work request completes, which also verifies the path.
//!
//! DC needs only the peer's address, which contains everything that an answer would. The initiator
//! picks a random connection id and sends its own parameters in a connect request. The initiator is
//! connected when any message arrives from the peer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ucs::{Error, Result, Secret};
use uct_core::provider::{EndpointId, Events};

use super::endpoint::EndpointState;
use super::tx::Transmitter;
use super::wire::{
    ConnectParams, DC_ADDRESS, DC_CONNECT_REQUEST, PeerAttributes, RC_ADDRESS, RC_HANDSHAKE,
};
use super::{Backend, DctAddress, InterfaceConfig, QpConnection, RemoteAddress, SignalMode};
use crate::domain::IbDomain;
use crate::fabric::LocalPort;
use crate::verbs::QpAddress;

/// The time that a connection has to complete, including the out-of-band delivery of the answer.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(120);

/// Owns the local parameters of an interface, and connects its endpoints.
pub struct ConnectionManager {
    pub config: InterfaceConfig,
    /// Whether `config.port` may be out of date.
    pub port_changed: bool,
    domain: Arc<IbDomain>,
    flush_word: RemoteAddress,
    /// The local DCT, if the backend is connectionless.
    dct: Option<DctAddress>,
}

impl ConnectionManager {
    pub fn new<B: Backend>(
        domain: Arc<IbDomain>,
        config: InterfaceConfig,
        tx: &Transmitter<B>,
    ) -> Self {
        Self {
            config,
            // The port was queried before the backend subscribed to port events.
            port_changed: true,
            domain,
            flush_word: tx.buffers.flush_address(),
            dct: tx.table.backend.dct_address(),
        }
    }

    /// Encodes the interface's address.
    pub fn encode_address(&self) -> Vec<u8> {
        match self.dct {
            Some(dct) => DC_ADDRESS.encode(&self.make_dc_params(dct)),
            None => RC_ADDRESS.encode(&self.config.port.address()),
        }
    }

    /// Fails if there is no path to the interface at `address`.
    pub fn check_reachable(&self, address: &[u8]) -> Result<()> {
        let remote_port = if self.dct.is_some() {
            DC_ADDRESS.decode::<ConnectParams>(address)?.port
        } else {
            RC_ADDRESS.decode(address)?
        };
        self.config.port.resolve_path(&remote_port).map(drop)
    }

    /// Queries the port again if it has changed. GID indices can differ after a link comes back up.
    pub fn refresh_port(&mut self) -> Result<()> {
        if self.port_changed {
            let device = self.domain.context().query_device()?;
            self.config.port = LocalPort::select(&device, &self.config.overrides)?;
            self.port_changed = false;
        }
        Ok(())
    }

    /// Starts a connection to the interface at `address`. Returns the offer, which is empty for DC.
    pub fn connect<B: Backend>(
        &self,
        tx: &mut Transmitter<B>,
        address: &[u8],
        secret: Secret,
    ) -> Result<(EndpointId, Vec<u8>)> {
        if let Some(dct) = self.dct {
            return Ok((self.send_dc_request(tx, dct, address, secret)?, Vec::new()));
        }
        self.check_reachable(address)?;
        let (id, qp) = tx.table.create_endpoint(&self.config.port, 0)?;
        Ok((id, RC_HANDSHAKE.encode(&self.make_params(qp, None))))
    }

    /// Creates and connects the endpoint for an RC `offer`. Returns the answer.
    pub fn accept_offer<B: Backend>(
        &self,
        tx: &mut Transmitter<B>,
        offer: &[u8],
    ) -> Result<(EndpointId, Vec<u8>)> {
        let offer: ConnectParams = RC_HANDSHAKE.decode(offer)?;
        let (id, qp) = tx.table.create_endpoint(&self.config.port, 0)?;
        self.connect_qp(tx, id, &offer, false, 0).inspect_err(|_| tx.destroy_endpoint(id))?;
        Ok((id, RC_HANDSHAKE.encode(&self.make_params(qp, Some(offer.qp)))))
    }

    /// Connects the endpoint that made an RC offer, and sends the connection's first message.
    pub fn process_answer<B: Backend>(
        &self,
        tx: &mut Transmitter<B>,
        id: EndpointId,
        answer: &[u8],
    ) -> Result<()> {
        self.connect_qp(tx, id, &RC_HANDSHAKE.decode(answer)?, true, 0)?;
        tx.schedule_control(id, |pending| pending.credit_grant = true);
        tx.post_pending_control();
        Ok(())
    }

    fn send_dc_request<B: Backend>(
        &self,
        tx: &mut Transmitter<B>,
        local_dct: DctAddress,
        address: &[u8],
        secret: Secret,
    ) -> Result<EndpointId> {
        let remote: ConnectParams = DC_ADDRESS.decode(address)?;
        let connection_id = u64::from_ne_bytes(ucs::random());
        let id =
            self.create_dc_endpoint(tx, connection_id, &remote, DctAddress::derive_key(secret))?;
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        tx.table.endpoints[id].state = EndpointState::ConnectRequested { deadline };
        let request = DC_CONNECT_REQUEST.encode(&(self.make_dc_params(local_dct), local_dct));
        tx.schedule_connect_request(id, request);
        tx.post_pending_control();
        Ok(id)
    }

    /// Creates the endpoint for a received DC connect `request`, and reports it in `events`.
    #[cold]
    pub fn accept_dc_request<B: Backend>(
        &self,
        tx: &mut Transmitter<B>,
        connection_id: u64,
        request: &[u8],
        events: &mut Events<'_>,
    ) {
        let request = DC_CONNECT_REQUEST.decode::<(ConnectParams, DctAddress)>(request);
        let result = request.and_then(|(remote, dct)| {
            Ok((self.create_dc_endpoint(tx, connection_id, &remote, dct.dc_key)?, dct.identity))
        });
        match result {
            Ok((id, identity)) => {
                tx.table.endpoints[id].state = EndpointState::Connected;
                tx.schedule_control(id, |pending| pending.credit_grant = true);
                events.accepted(id, identity);
            }
            Err(error) => tracing::warn!(
                "dc_mlx5 on {}: rejected a peer's connect request, which will time out: {error}",
                self.config.port
            ),
        }
    }

    fn create_dc_endpoint<B: Backend>(
        &self,
        tx: &mut Transmitter<B>,
        connection_id: u64,
        remote: &ConnectParams,
        dc_key: u64,
    ) -> Result<EndpointId> {
        if tx.table.find_by_qp(connection_id).is_some() {
            let cause = format_args!("connection_id={connection_id:#x} is already in use");
            return Err(Error::invalid(DC_CONNECT_REQUEST.name, cause));
        }
        // A DCI or DCT has one MTU for all its peers.
        let (local_mtu, remote_mtu) = (self.config.port.mtu.bytes(), remote.port.mtu().bytes());
        if local_mtu != remote_mtu {
            let cause = format_args!("mismatch: local={local_mtu}, remote={remote_mtu}");
            return Err(Error::unavailable("the DC MTU", cause)
                .with_hint("give both ports the same MTU, or use an RC transport"));
        }
        let (id, _) = tx.table.create_endpoint(&self.config.port, connection_id)?;
        self.connect_qp(tx, id, remote, false, dc_key).inspect_err(|_| tx.destroy_endpoint(id))?;
        Ok(id)
    }

    fn make_dc_params(&self, dct: DctAddress) -> ConnectParams {
        self.make_params(QpAddress { qpn: dct.dctn, psn: 0 }, None)
    }

    fn make_params(&self, qp: QpAddress, offer_qp: Option<QpAddress>) -> ConnectParams {
        let config = &self.config;
        ConnectParams {
            port: config.port.address(),
            qp,
            offer_qp,
            required_signal_mode: config.required_signal_mode,
            seg_size: config.seg_size,
            has_masked_atomics: config.has_masked_atomics,
            attributes: PeerAttributes {
                credit_window: config.credit_window(),
                has_atomics: config.has_atomics,
                flush_address: self.flush_word.address,
                flush_rkey: self.flush_word.rkey,
            },
        }
    }

    /// Validates `remote`, and connects the endpoint's QP to the QP or DCT that it describes.
    fn connect_qp<B: Backend>(
        &self,
        tx: &mut Transmitter<B>,
        id: EndpointId,
        remote: &ConnectParams,
        is_answer: bool,
        dc_key: u64,
    ) -> Result<()> {
        tx.ring_doorbell();
        let endpoint = &mut tx.table.endpoints[id];
        let EndpointState::Created(created) = &endpoint.state else {
            let cause = format_args!("endpoint {} has failed or is not expecting an answer", id.0);
            return Err(Error::invalid(RC_HANDSHAKE.name, cause));
        };
        let (port, local) = (&created.0, created.1);
        let expected = is_answer.then_some(local);
        if remote.offer_qp != expected {
            let cause = format_args!(
                "meant for another endpoint: offer_qp={:?}, expected {expected:?}",
                remote.offer_qp
            );
            return Err(Error::invalid(RC_HANDSHAKE.name, cause));
        }
        self.check_compatible(remote)?;
        let required_signal_mode = self.config.required_signal_mode;
        let signal_mode = SignalMode::negotiate(required_signal_mode, remote.required_signal_mode)?;
        let path = port.resolve_path(&remote.port)?;
        let max_transfer = self.config.capabilities().max_transfer;
        if (path.max_message_size as usize) < max_transfer || path.max_rd_atomic == 0 {
            let cause = format_args!(
                "the peer's limits are too low: max_msg_sz={} (required {max_transfer}), \
                 max_rd_atomic={} (required 1)",
                path.max_message_size, path.max_rd_atomic
            );
            return Err(Error::unavailable(port, cause).with_hint("use tcp for this peer"));
        }
        let connection = QpConnection { path, local, remote: remote.qp, dc_key };
        tx.table.backend.connect_qp(&mut endpoint.qp, &connection)?;
        tracing::debug!(%port, qpn = local.qpn.0, %path, ?signal_mode, "the QP is ready to send");
        if signal_mode == SignalMode::Immediate && required_signal_mode.is_none() {
            tracing::info!(
                "the peer requires immediate signals, which are counted only during the target's progress"
            );
        }

        let now = Instant::now();
        endpoint.state = EndpointState::Connecting { deadline: now + CONNECT_TIMEOUT };
        endpoint.peer = remote.attributes;
        endpoint.tx_credits = remote.attributes.credit_window;
        endpoint.signal_mode = signal_mode;
        tx.table.timers.add_deadline(now + CONNECT_TIMEOUT);
        tx.table.timers.schedule_keepalive(now);
        Ok(())
    }

    /// Checks the credit window, the segment size and the atomic support of `remote`.
    fn check_compatible(&self, remote: &ConnectParams) -> Result<()> {
        let config = &self.config;
        if remote.attributes.credit_window == 0 {
            return Err(Error::invalid(RC_HANDSHAKE.name, "credit_window=0, expected at least 1"));
        }
        if remote.seg_size != config.seg_size {
            let cause =
                format_args!("mismatch: local={}, remote={}", config.seg_size, remote.seg_size);
            return Err(Error::unavailable("UCT_IB_SEG_SIZE", cause)
                .with_hint("set the same value at both ends"));
        }
        // One end's emulated atomics would not be atomic against the other end's native atomics.
        let both_have_atomics = config.has_atomics && remote.attributes.has_atomics;
        if both_have_atomics && remote.has_masked_atomics != config.has_masked_atomics {
            let cause = format_args!(
                "only one end supports them: local={}, remote={}",
                config.has_masked_atomics, remote.has_masked_atomics
            );
            return Err(Error::unavailable("masked atomics", cause)
                .with_hint("use the same settings at both ends, or use rc_verbs"));
        }
        Ok(())
    }
}
