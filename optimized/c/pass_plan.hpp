#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/backend.hpp"
#include "optimized/api/plan.hpp"

namespace seamcheck::optimized::c {

// The names under which a request lists offsets among its tensors: the queries', then the keys'.
inline constexpr std::array kOffsetNames = {"cu_seqlens",   "cu_seqlens_padded",   "seqlens",
                                            "cu_seqlens_k", "cu_seqlens_k_padded", "seqlens_k"};

struct NamedTensor {
  std::string name;
  TensorRef tensor;  // `data` need only have the alignment that it will have.
};

// One pass, for tensors that differ from run to run in nothing but their addresses.
class PassPlan {
 public:
  // The problem has the layout that gives the tensors their shapes.
  PassPlan(const Kernels& kernels, const Problem& problem, const Pack& pack, Pass pass,
           const std::vector<NamedTensor>& tensors);

  // The tensors that the kernels cannot take as they are. A run gets dense copies of them.
  const std::vector<std::string>& copied() const { return copied_; }
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  void run(void* const* addresses, void* workspace, void* stream, Communicator* communicator) const;

 private:
  std::size_t slot_of(const std::string& name) const;
  bool takes(std::size_t slot, const TensorRef& tensor, const View& view) const;
  void add(const Problem& problem, std::size_t slot, TensorRef tensor);
  void queue(std::vector<View>& views, Run run, Context& context) const;

  Kernels kernels_;
  UntypedPlan plan_;
  Pass pass_;
  std::vector<View> views_;
  // For each address of a run, its place in views_. Those past the end are offsets.
  std::vector<std::size_t> slots_;
  std::vector<std::string> copied_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace seamcheck::optimized::c
