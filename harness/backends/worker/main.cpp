// seamcheck_worker [BACKEND]: runs one backend for the judge.
#include "harness/backends/runner/serve.hpp"

int main(int argc, char** argv) {
  using namespace seamcheck::backends;
  return serve_judge([&] { return load_backend(argc > 1 ? argv[1] : ""); });
}
