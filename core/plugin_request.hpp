// A Call as the C structures of plugin.h, and the reverse. Neither direction validates, since
// refusing an invalid case is the backend's job.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/backend.hpp"
#include "core/plugin.h"

namespace seamcheck {

// Points into the call, which must outlive it. It has no communicator, and of the options only
// those that are `known`.
class OwnedRequest {
 public:
  OwnedRequest(const Call& call, DLDevice device, const Features& known);
  OwnedRequest(const OwnedRequest&) = delete;
  OwnedRequest& operator=(const OwnedRequest&) = delete;

  SeamcheckRequest& get() { return request_; }

 private:
  struct OwnedLayout {
    void assign(const Layout& from, const std::vector<int64_t>& ignored_offsets);

    std::vector<int64_t> offsets;
    std::vector<int64_t> padded_offsets;
    SeamcheckLayout layout{};
  };

  std::string format_, dtype_, partition_, scheme_;
  OwnedLayout queries_, keys_;
  std::vector<Value> values_;
  std::vector<SeamcheckParameter> parameters_;
  std::vector<SeamcheckTensor> tensors_;
  SeamcheckRequest request_{};
};

// The result has no communicator.
Call call_of(const SeamcheckRequest& request);

}  // namespace seamcheck
