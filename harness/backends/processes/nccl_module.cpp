#include "harness/backends/process_modules.hpp"
#include "harness/transport/carrier.hpp"

seamcheck::transport::Carrier* seamcheck_nccl_carrier(seamcheck::transport::Device& card) {
  return seamcheck::transport::make_nccl_carrier(card).release();
}
