// Position p sees the tokens of its selected blocks, and those after its last complete block.
#include <algorithm>

#include "reference/masked_attention.hpp"
#include "reference/qsa.hpp"

namespace seamcheck::reference {

BlockIds given_blocks(const Request& request) {
  return [blocks = Input(request, "blocks")](int64_t row) {
    std::vector<double> ids(blocks.width());
    blocks.read(row, 0, ids.data());
    return ids;
  };
}

Results attend_to_blocks(const Request& request, const BlockIds& ids) {
  const Sequences sequences(request.problem.layout.lengths);
  const int64_t block_size = request.problem.integer("block_size");

  Mask mask;
  mask.keys_seen_by = [&](int64_t sequence, int64_t p) {
    const int64_t candidates = (p + 1) / block_size;
    std::vector<double> selected = ids(sequences[sequence].begin + p);
    // A selection under test may be wrong in any way. That is reported with the selection.
    std::erase_if(selected,
                  [&](double id) { return !(id >= 0 && id < static_cast<double>(candidates)); });
    std::ranges::sort(selected);

    std::vector<Range> seen;
    const auto see = [&](int64_t begin, int64_t end) {
      if (!seen.empty() && begin <= seen.back().end) {
        seen.back().end = end;
      } else if (begin < end) {
        seen.push_back({begin, end});
      }
    };
    for (const double id : selected) {
      const int64_t first = static_cast<int64_t>(id) * block_size;
      see(first, first + block_size);
    }
    see(candidates * block_size, p + 1);
    return seen;
  };
  mask.queries_seeing = [&](int64_t sequence, int64_t key) {
    return Range{key, sequences[sequence].size()};
  };
  return masked_attention(request, mask);
}

Results qsa_attention(const Request& request) {
  return attend_to_blocks(request, given_blocks(request));
}

}  // namespace seamcheck::reference
