#include "harness/backends/process_modules.hpp"
#include "harness/transport/gpu_transport.hpp"

seamcheck::transport::GpuTransport* seamcheck_nccl_transport(seamcheck::transport::Device& card) {
  return seamcheck::transport::make_nccl_transport(card).release();
}
