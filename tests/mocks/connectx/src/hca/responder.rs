//! The responder: validates and executes each operation of a request, and writes receive CQEs.
//!
//! The error value of each function is the `nak_code` of the response.

use std::sync::atomic::Ordering::SeqCst;

use zerocopy::IntoBytes;

use super::addressing::HcaId;
use super::cq::{self, Cqe, InlineScatter, syndrome};
use super::events::{EventType, raise_event};
use super::fabric::{
    NAK_NOT_READY, NAK_RNR, NAK_UNREACHABLE, OperationHeader, RequestHeader, ResponseHeader,
    take_header,
};
use super::memory::{self, DataSegment, DmaRange, scatter_data};
use super::placement::DataPlacement;
use super::qp::{PSN_MASK, QpState, QpType};
use super::{Hca, wqe};

impl Hca {
    /// Executes the operations of a request frame until one fails, and returns the response frame.
    pub(super) fn handle_request(&mut self, mut frame: &[u8]) -> Vec<u8> {
        let request: RequestHeader = take_header(&mut frame);
        let mut placement =
            DataPlacement::new(size_of::<ResponseHeader>(), self.reorder_rng.split());
        let mut executed_count = 0;
        let result = self.validate_request(&request).and_then(|()| {
            while !frame.is_empty() {
                let operation: OperationHeader = take_header(&mut frame);
                let payload_len =
                    if wqe::has_response_data(operation.opcode) { 0 } else { operation.len };
                let payload = frame.split_off(..payload_len as usize).unwrap_or_default();
                self.execute_operation(&request, &operation, payload, &mut placement)?;
                executed_count += 1;
            }
            Ok(())
        });
        let mut response = placement.into_response();
        let nak_code = result.err().unwrap_or(0);
        self.update_rc_responder(request.responder_qpn, executed_count, nak_code);
        let RequestHeader { batch_id, requester_qpn, .. } = request;
        let header = ResponseHeader { batch_id, requester_qpn, executed_count, nak_code };
        response[..size_of::<ResponseHeader>()].copy_from_slice(header.as_bytes());
        response
    }

    /// Checks that the responder QP can receive, and that it accepts packets from this requester.
    fn validate_request(&self, request: &RequestHeader) -> Result<(), u8> {
        let qp = self.qps.objects.get(&{ request.responder_qpn }).ok_or(NAK_UNREACHABLE)?;
        let context = &qp.context;
        match context.state {
            QpState::Reset | QpState::Init => return Err(NAK_NOT_READY),
            QpState::Error => return Err(NAK_UNREACHABLE),
            QpState::Rtr | QpState::Rts => {}
        }
        let accepts_requester = match qp.qp_type {
            QpType::Dct => request.is_dc == 1,
            QpType::Dci => false,
            QpType::Rc => {
                let has_reverse_route =
                    qp.hca_id.resolve_route(&context.path) == Some(HcaId(request.requester_hca));
                request.is_dc == 0
                    && context.remote_qpn == request.requester_qpn
                    && has_reverse_route
                    && context.next_rcv_psn == request.psn
            }
        };
        if !accepts_requester || qp.hca_id.0 != request.responder_hca {
            return Err(NAK_UNREACHABLE);
        }
        if qp.qp_type == QpType::Dct && qp.dc_key != request.dc_key {
            return Err(syndrome::REMOTE_ACCESS_ERR);
        }
        Ok(())
    }

    /// Advances the expected PSN of an RC responder, and moves it to the error state after a fatal
    /// NAK. A DCT has no PSN in the mock, and stays operational after a NAK.
    fn update_rc_responder(&mut self, qpn: u32, executed_count: u32, nak_code: u8) {
        let Some(qp) = self.qps.objects.get_mut(&qpn).filter(|qp| qp.qp_type == QpType::Rc) else {
            return;
        };
        qp.context.next_rcv_psn = (qp.context.next_rcv_psn + executed_count) & PSN_MASK;
        match nak_code {
            syndrome::REMOTE_ACCESS_ERR => raise_event(&qp.subscriptions, EventType::AccessError),
            syndrome::REMOTE_INVAL_REQ_ERR => {
                raise_event(&qp.subscriptions, EventType::InvalidRequestError);
            }
            syndrome::REMOTE_OP_ERR => {}
            _ => return,
        }
        self.move_qp_to_error(qpn);
    }

    fn execute_operation<'a>(
        &mut self,
        request: &RequestHeader,
        operation: &OperationHeader,
        payload: &'a [u8],
        placement: &mut DataPlacement<'a>,
    ) -> Result<(), u8> {
        let qp = &self.qps[request.responder_qpn];
        let OperationHeader { opcode, rkey, remote_address, len, fm_ce_se, .. } = *operation;
        // With mismatched path MTUs, only a message that fits in one packet of each MTU is valid.
        if request.mtu != qp.context.mtu && len > 128 << request.mtu.min(qp.context.mtu) {
            return Err(syndrome::REMOTE_INVAL_REQ_ERR);
        }
        let needs_receive_wqe = matches!(opcode, wqe::SEND | wqe::SEND_IMM | wqe::RDMA_WRITE_IMM);
        if needs_receive_wqe && self.rqs[qp.rqn.ok_or(syndrome::REMOTE_INVAL_REQ_ERR)?].is_empty() {
            return Err(NAK_RNR);
        }
        let translate_rkey = |access_flag| {
            let segment = DataSegment { mkey: rkey, address: remote_address, len };
            self.mkeys
                .translate_segment(qp.pdn, segment, access_flag)
                .filter(|_| qp.context.access_flags & access_flag != 0)
                .ok_or(syndrome::REMOTE_ACCESS_ERR)
        };
        let is_out_of_order =
            request.allows_out_of_order == 1 && qp.allows_out_of_order(request.sl);
        match opcode {
            wqe::RDMA_READ => {
                let ranges = translate_rkey(memory::ACCESS_REMOTE_READ)?;
                placement.execute_read(ranges, fm_ce_se, is_out_of_order);
            }
            wqe::RDMA_WRITE | wqe::RDMA_WRITE_IMM => {
                let ranges = translate_rkey(memory::ACCESS_REMOTE_WRITE)?;
                let is_relaxed = self.mkeys.has_relaxed_ordering(rkey);
                placement.execute_write(ranges, payload, fm_ce_se, is_out_of_order, is_relaxed);
            }
            wqe::SEND | wqe::SEND_IMM => {}
            _ => {
                let is_masked = matches!(opcode, wqe::ATOMIC_MASKED_CS | wqe::ATOMIC_MASKED_FA);
                let is_enabled = qp.context.atomic_mode >= if is_masked { 3 } else { 1 };
                if !is_enabled || !remote_address.is_multiple_of(len.into()) {
                    return Err(syndrome::REMOTE_INVAL_REQ_ERR);
                }
                let ranges = translate_rkey(memory::ACCESS_REMOTE_ATOMIC)?;
                placement.order_after_writes(fm_ce_se);
                let old_value = execute_atomic(ranges[0], operation);
                placement.append_response(&old_value.to_be_bytes()[8 - len as usize..]);
            }
        }
        if needs_receive_wqe {
            placement.order_after_writes(fm_ce_se);
            self.complete_receive(request, operation, payload)?;
        }
        Ok(())
    }

    /// Consumes a receive WQE, scatters the payload of a send to it or to the CQE, and writes the CQE.
    fn complete_receive(
        &mut self,
        request: &RequestHeader,
        operation: &OperationHeader,
        payload: &[u8],
    ) -> Result<(), u8> {
        let qp = &self.qps[request.responder_qpn];
        let rq = &mut self.rqs[qp.rqn.ok_or(NAK_RNR)?];
        let (pdn, (wqe_counter, segments)) = (rq.pdn, rq.pop_wqe().ok_or(NAK_RNR)?);
        let mut cqe = Cqe {
            opcode: match operation.opcode {
                wqe::SEND => cq::CQE_RESP_SEND,
                wqe::SEND_IMM => cq::CQE_RESP_SEND_IMM,
                _ => cq::CQE_RESP_WR_IMM,
            },
            qpn: request.responder_qpn,
            user_index: qp.user_index,
            wqe_counter,
            byte_count: operation.len,
            immediate: operation.immediate,
            sl_rqpn: u32::from(request.sl) << 24 | request.requester_qpn,
            slid: HcaId(request.requester_hca).lid(),
            solicited: operation.fm_ce_se & wqe::CTRL_SOLICITED != 0,
            ..Cqe::default()
        };
        let max_scatter_len =
            if self.cqs[qp.receive_cqn].allows_scatter { qp.max_receive_scatter_len } else { 0 };
        let capacity: usize = segments.iter().map(|segment| segment.len as usize).sum();
        let mut result = Ok(());
        match (
            payload.len(),
            self.mkeys.translate_segments(pdn, &segments, memory::ACCESS_LOCAL_WRITE),
        ) {
            _ if cqe.opcode == cq::CQE_RESP_WR_IMM || payload.is_empty() => {}
            (len, _) if len > capacity => {
                (cqe.opcode, cqe.syndrome) = (cq::CQE_RESP_ERR, syndrome::LOCAL_LENGTH_ERR);
                result = Err(syndrome::REMOTE_INVAL_REQ_ERR);
            }
            (_, None) => {
                (cqe.opcode, cqe.syndrome) = (cq::CQE_RESP_ERR, syndrome::LOCAL_PROT_ERR);
                result = Err(syndrome::REMOTE_OP_ERR);
            }
            // The 32-byte format would overwrite `slid` and `sl_rqpn`, which a DCT must report.
            (len, _) if len <= max_scatter_len.min(32) && qp.qp_type != QpType::Dct => {
                cqe.inline_scatter = InlineScatter::Scatter32(payload);
            }
            (len, _) if len <= max_scatter_len => {
                cqe.inline_scatter = InlineScatter::Scatter64(payload);
            }
            (_, Some(ranges)) => scatter_data(payload, &ranges),
        }
        self.cqs[qp.receive_cqn].write_cqe(cqe);
        result
    }
}

/// Applies an atomic operation to `target`, a word in host byte order. Returns the old value.
fn execute_atomic(target: DmaRange, operation: &OperationHeader) -> u64 {
    let [swap_add, compare, mask, compare_mask] = operation.atomic_operands;
    let compute_new_value = |old: u64| match operation.opcode {
        // Each set bit of `mask` is a field boundary: no carry propagates out of that bit.
        wqe::ATOMIC_FA | wqe::ATOMIC_MASKED_FA => {
            (old & !mask).wrapping_add(swap_add & !mask) ^ ((old ^ swap_add) & mask)
        }
        _ if (old ^ compare) & compare_mask == 0 => old & !mask | swap_add & mask,
        _ => old,
    };
    // SeqCst: pairs with any CPU access to the word, and publishes the batch's earlier writes.
    match target.len {
        4 => {
            let word = target.as_atomic_u32(0);
            word.update(SeqCst, SeqCst, |old| compute_new_value(old.into()) as u32).into()
        }
        _ => target.as_atomic_u64(0).update(SeqCst, SeqCst, compute_new_value),
    }
}
