cmake_minimum_required(VERSION 3.16)
project(uctrs_examples C)

find_package(uctrs 0.1 REQUIRED)
add_executable(ring ring.c)
target_link_libraries(ring uctrs::uctrs)
add_executable(ring_static ring.c)
target_link_libraries(ring_static uctrs::static)

find_package(MPI COMPONENTS C)
if(MPI_FOUND)
  add_executable(mpi_halo mpi_halo.c)
  target_link_libraries(mpi_halo uctrs::uctrs MPI::MPI_C)
endif()
