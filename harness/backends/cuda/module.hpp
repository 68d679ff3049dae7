// What libseamcheck_cuda_backend.so exports, besides seamcheck_backend().
#pragma once

#include "core/plugin.h"
#include "harness/transport/device.hpp"

// The same backend without the kernels that need a particular card.
extern "C" __attribute__((visibility("default"))) const SeamcheckBackend*
seamcheck_portable_backend();

// The caller owns the result. Gives null, and the reason, if no card is usable.
extern "C" __attribute__((visibility("default"))) seamcheck::transport::Device*
seamcheck_cuda_device(int index, SeamcheckMessage* message);
