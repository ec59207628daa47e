//! The providers that this crate's features link in.

#[cfg(feature = "shm")]
uct_core::provide!(built_in uct_shm::Shm);
#[cfg(feature = "tcp")]
uct_core::provide!(built_in uct_tcp::Tcp);
#[cfg(feature = "ib")]
uct_core::provide!(built_in uct_ib::Ib);
#[cfg(feature = "ib-mlx5")]
uct_core::provide!(built_in uct_ib_mlx5::Mlx5);
#[cfg(feature = "cuda-ipc")]
uct_core::provide!(built_in uct_cuda_ipc::CudaIpc);
