//! The `cuda_ipc` provider as `libuctrs_cuda_ipc.so`.

uct_core::provide!(module uct_cuda_ipc::CudaIpc);
