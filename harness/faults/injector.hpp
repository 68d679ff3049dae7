// One rank's call of the real backend, and the three ways to inject a fault into it: alter the call
// before or after it runs, replace a kernel, or replace the communicator.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "core/backend.hpp"
#include "optimized/kernels.hpp"
#include "optimized/parallel/shards.hpp"

namespace seamcheck::faults {

// Faults are written in the kernels' own words.
using namespace optimized;
using parallel::Pieces;

template <class Arguments>
constexpr auto kernel_for() {
  return std::get<Kernel<Arguments> Kernels::*>(
      std::tuple(&Kernels::sum_rows, &Kernels::attention_forward, &Kernels::attention_backward,
                 &Kernels::norm_rotate, &Kernels::select_blocks, &Kernels::sparse_attention_forward,
                 &Kernels::sparse_attention_backward, &Kernels::gdn_forward, &Kernels::gdn_backward,
                 &Kernels::conv_forward, &Kernels::conv_backward, &Kernels::conv_cache,
                 &Kernels::sink_gradient, &Kernels::rope, &Kernels::loss_sums,
                 &Kernels::loss_forward, &Kernels::loss_backward));
}

const Kernels& real_kernels();

// Tampering may need more workspace than the real call asked for.
class Workspace {
 public:
  explicit Workspace(std::size_t bytes) : memory_(bytes + Context::kAlignment) {}
  void* data();

 private:
  std::vector<std::byte> memory_;
};

// Runs the real kernel that takes these arguments.
template <class Arguments>
void compute(const Arguments& args) {
  const Kernel<Arguments>& kernel = real_kernels().*kernel_for<Arguments>();
  Context sizing;
  kernel(args, sizing);
  Workspace workspace(sizing.peak());
  Context context(workspace.data(), sizing.peak(), nullptr);
  kernel(args, context);
}

class Injector {
 public:
  explicit Injector(Call call) : call_(std::move(call)), kernels_(real_kernels()) {}

  // A change must keep the shapes of the rank's tensors.
  Problem& problem() { return call_.problem; }
  const Call& call() const { return call_; }
  int ranks() const { return call_.problem.sharding.ranks(); }
  bool is_thd() const { return call_.problem.layout.format == Format::thd; }
  // In the rank's own shard of a tensor. With Extent::padded, the tail is one more sequence.
  View view(const std::string& name) const;
  Pieces pieces(const std::string& name, parallel::Extent extent = parallel::Extent::real) const;

  // `replacement` gets a copy of the arguments in place of the kernel, which it may compute().
  template <class Arguments>
  void replace(std::function<void(Arguments&)> replacement) {
    kernels_.*kernel_for<Arguments>() = [replacement](Arguments args, Context& context) {
      if (!context.sizing()) replacement(args);
    };
  }

  // What the rank receives turns into zeros.
  void lose_messages();

  // Whatever the rows that `chosen(sequence, position)` picks held before the call, they hold
  // after it. Positions count padding too.
  void run_without_writing(const std::vector<std::string>& outputs,
                           const std::function<bool(int64_t, int64_t)>& chosen);

  // Runs an op that moves rows on the gathered thd tensors, as though they had this layout, and
  // gives each rank its shard of that.
  void run_gathered(const Layout& mistaken);

  // Only the first of these has an effect.
  void run();
  void skip() { finished_ = true; }

 private:
  Call call_;
  Kernels kernels_;
  std::unique_ptr<Communicator> communicator_;
  bool finished_ = false;
};

// The same rows, as one sequence that ends with the last real token.
Layout as_one_sequence(const Layout& layout);
// The same rows, with all padding taken to lie at the end.
Layout without_gaps(const Layout& layout);

// Different at each call, as the order of a race would be.
uint32_t race_order();

}  // namespace seamcheck::faults
