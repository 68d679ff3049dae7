#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string_view>

#include "core/error.hpp"
#include "harness/transport/device.hpp"

namespace seamcheck::test {

// Skips without a GPU, unless SEAMCHECK_REQUIRE_GPU is 1.
class OnCard : public testing::Test {
 protected:
  void SetUp() override {
    try {
      device_ = transport::open_cuda_device();
    } catch (const InvalidInput& error) {
      const char* required = std::getenv("SEAMCHECK_REQUIRE_GPU");
      ASSERT_FALSE(required != nullptr && std::string_view(required) == "1") << error.what();
      GTEST_SKIP() << error.what();
    }
  }

  transport::Device& device() const { return *device_; }

 private:
  std::unique_ptr<transport::Device> device_;
};

}  // namespace seamcheck::test
