// What the modules of the MPI and NCCL transports export. They come from the same build as their
// callers, so C++ types and exceptions may cross.
#pragma once

#include "harness/backends/backends.hpp"

namespace seamcheck::transport {
class GpuTransport;
class Device;
}  // namespace seamcheck::transport

extern "C" {

// In libseamcheck_mpi_transport.so: open_backend() for ranks that are processes.
__attribute__((visibility("default"))) void seamcheck_open_processes(
    const seamcheck::BackendOptions& options, seamcheck::ExecutorFactory& factory);

// In libseamcheck_nccl_transport.so. The caller owns the result.
__attribute__((visibility("default"))) seamcheck::transport::GpuTransport* seamcheck_nccl_transport(
    seamcheck::transport::Device& card);
}
