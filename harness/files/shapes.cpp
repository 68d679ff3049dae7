#include "harness/files/shapes.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/error.hpp"
#include "core/text.hpp"
#include "harness/files/axis_orders.hpp"
#include "harness/files/offsets.hpp"
#include "harness/files/values.hpp"

namespace seamcheck::files {
namespace {

// More heads than this, and fewer tokens than heads, mean that the two axes were swapped.
constexpr int64_t kMostPlausibleHeads = 128;

// One stored array, and what it stands for.
struct Entry {
  const TensorSpec* spec;
  const StoredArray* array;
  bool of_one_rank;
  Shape shape;  // Without spare axes of length 1, and with the trailing axes of moved rows as one.

  std::string witness() const {
    return fmt::format("/{} of shape {}", array->path, to_string(array->shape));
  }
};

class Inference {
 public:
  Inference(Contents& contents, Problem& problem) : contents_(contents), problem_(problem) {}

  void run() {
    collect(problem_.signature().inputs, contents_.inputs);
    collect(problem_.signature().outputs, contents_.outputs);
    require_memory_for(arrays_);
    for (const Entry& entry : entries_) infer_optional_dim(entry);
    for (Entry& entry : entries_) entry.shape = plain_shape(entry);
    const std::string suspicion = heads_first_suspicion();
    try {
      infer_layouts();
      infer_sizes();
      validate(problem_);
      for (const Entry& entry : entries_) require_shape(entry);
    } catch (const InvalidInput& error) {
      if (suspicion.empty()) throw;
      throw InvalidInput(fmt::format("{}. Note that {}", error.what(), suspicion));
    }
    if (!suspicion.empty()) settle_suspicion(suspicion);
    check_memory(problem_);
  }

 private:
  Format format() const { return problem_.layout.format; }
  int ranks() const { return problem_.sharding.ranks(); }

  void collect(const std::vector<TensorSpec>& specs, const StoredTensors& tensors) {
    for (const TensorSpec& spec : specs) {
      const auto found = tensors.find(spec.name);
      if (found == tensors.end()) continue;
      require_every_rank(spec, found->second);
      for (const StoredArray& array : found->second.whole) add(spec, array, false);
      for (const auto& [rank, arrays] : found->second.by_rank) {
        for (const StoredArray& array : arrays) add(spec, array, true);
      }
    }
  }

  void add(const TensorSpec& spec, const StoredArray& array, bool of_one_rank) {
    if (!array.obstacle.empty()) throw InvalidInput("/" + array.path + " " + array.obstacle);
    entries_.push_back({&spec, &array, of_one_rank});
    arrays_.push_back(array);
  }

  void require_every_rank(const TensorSpec& spec, const StoredTensor& tensor) const {
    if (tensor.by_rank.empty()) return;
    const auto& [last_rank, last] = *tensor.by_rank.rbegin();
    if (!tensor.whole.empty()) {
      throw InvalidInput(
          fmt::format("{} is given both whole, as /{}, and by rank, as /{}; keep one", spec.name,
                      tensor.whole[0].path, last[0].path));
    }
    if (last_rank >= ranks()) {
      throw InvalidInput(fmt::format(
          "there is a /{}, but cp={} and sp={} make {} rank(s); set those attributes, and number "
          "the ranks from 0 within their group",
          last[0].path, problem_.sharding.cp, problem_.sharding.sp, ranks()));
    }
    if (!spec.is_sharded() && spec.axis != Axis::rank) return;
    for (int rank = 0; rank < ranks(); ++rank) {
      const auto found = tensor.by_rank.find(rank);
      if (found == tensor.by_rank.end()) {
        throw InvalidInput(fmt::format(
            "rank {} of {} has no shard of {}; add it, or pass its file too (the files of one "
            "call share a dump_id)",
            rank, ranks(), spec.name));
      }
      if (found->second.size() > 1) {
        throw InvalidInput(fmt::format(
            "/{} is in both {} and {}; give each call and group a dump_id of its own",
            found->second[0].path, found->second[0].file.string(), found->second[1].file.string()));
      }
    }
  }

  std::vector<std::string> leading_axes(const TensorSpec& spec) const {
    if (spec.axis == Axis::shared) return {};
    if (spec.axis == Axis::sequence) return {"N"};
    if (spec.axis == Axis::block) return {"NB"};
    if (spec.axis == Axis::rank) return {"ranks"};
    if (format() == Format::thd) return {"T"};
    if (format() == Format::bshd) return {"B", "S"};
    return {"S", "B"};
  }

  std::string axis_names(const TensorSpec& spec) const {
    std::string text;
    for (const std::string& name : leading_axes(spec)) text += ", " + name;
    for (const std::string& name : problem_.dims_of(spec)) text += ", " + name;
    return "[" + text.erase(0, 2) + "]";
  }

  bool is_shard(const Entry& entry) const { return entry.of_one_rank && entry.spec->is_sharded(); }

  // An input has its optional axis if it is shaped as one that always has an axis there. Counting
  // axes would not do, since spare ones of length 1 are allowed.
  void infer_optional_dim(const Entry& entry) {
    const std::vector<std::string> option = split(entry.spec->optional_dim.when, "=");
    if (option.size() != 2 || problem_.parameters.contains(option[0])) return;
    const auto leading = [](const Entry& of) {
      return Shape(of.array->shape.begin(), of.array->shape.end() - !of.array->shape.empty());
    };
    for (const Entry& other : entries_) {
      const std::vector<std::string>& dims = other.spec->dims;
      if (dims.size() == 2 && std::vector{dims[0]} == entry.spec->dims &&
          other.spec->has_tokens() && leading(other) == leading(entry) &&
          element_count(entry.array->shape) > element_count(leading(entry))) {
        problem_.set(option[0], option[1]);
      }
    }
  }

  Shape plain_shape(const Entry& entry) const {
    const TensorSpec& spec = *entry.spec;
    Shape shape = entry.array->shape;
    const bool is_scalar = spec.axis == Axis::shared && spec.dims[0] == "1";
    if (spec.axis == Axis::rank || is_scalar) return {element_count(shape)};
    const std::size_t dims = problem_.dims_of(spec).size();
    const std::size_t leading = leading_axes(spec).size();
    if (problem_.signature().moves_rows && shape.size() >= leading) {
      if (format() == Format::thd && shape.size() > 1 && shape[0] == 1 &&
          addressed_rows(contents_.settings, spec.axis) > (is_shard(entry) ? ranks() : 1)) {
        shape.erase(shape.begin());
      }
      const int64_t channels = element_count(Shape(shape.begin() + leading, shape.end()));
      shape.resize(leading);
      shape.push_back(channels);
    }
    // [1, T, ...] and [T, 1, ...] under thd, or a depthwise weight [C, 1, W].
    if (shape.size() == leading + dims + 1 && leading < 2) {
      const auto spare = std::ranges::find(shape, 1);
      if (spare != shape.end() && spare - shape.begin() < 2) shape.erase(spare);
    }
    if (shape.size() == leading + dims) return shape;
    throw InvalidInput(fmt::format("{} should have the axes {} under format {}", entry.witness(),
                                   axis_names(spec), to_string(format())));
  }

  const Entry* first_along(Axis axis) const {
    const auto found =
        std::ranges::find(entries_, axis, [](const Entry& entry) { return entry.spec->axis; });
    return found == entries_.end() ? nullptr : &*found;
  }

  TokenAxes token_axes(const Entry& entry) const {
    const int64_t rows = entry.shape[format() == Format::bshd ? 1 : 0];
    return {.batch = format() == Format::thd ? 1 : entry.shape[format() == Format::bshd ? 0 : 1],
            .length = element_count({rows, is_shard(entry) ? ranks() : 1}),
            .witness = entry.witness()};
  }

  void infer_layouts() {
    const Entry& query = *first_along(Axis::query);
    problem_.layout = read_layout(contents_, problem_, Axis::query, token_axes(query));
    const Entry* key = first_along(Axis::key);
    const bool may_differ = key != nullptr && problem_.signature().has_key_layout;
    Layout keys =
        read_layout(contents_, problem_, Axis::key, token_axes(may_differ ? *key : query));
    if (keys != problem_.layout) problem_.key_layout = std::move(keys);
  }

  void infer_sizes() {
    for (const Entry& entry : entries_) {
      const std::vector<std::string> dims = problem_.dims_of(*entry.spec);
      for (std::size_t i = 0; i < dims.size(); ++i) {
        const Dim dim(dims[i]);
        if (dim.parameter.empty() || problem_.parameters.contains(dim.parameter)) continue;
        const int64_t extent = entry.shape[entry.shape.size() - dims.size() + i];
        problem_.set(dim.parameter,
                     std::to_string(element_count({extent - dim.offset, dim.divisor})));
      }
    }
  }

  void require_shape(const Entry& entry) const {
    const TensorSpec& spec = *entry.spec;
    const Shape wanted =
        entry.of_one_rank ? problem_.shard_shape(spec) : problem_.whole_shape(spec);
    if (entry.shape == wanted) return;
    const char* cure = "";
    if (std::ranges::is_permutation(entry.shape, wanted)) {
      cure = "; transpose it, as tokens come first and heads after them";
    } else if (entry.shape == problem_.shard_shape(spec)) {
      cure = "; it looks like a shard, which belongs under /rank<r>";
    }
    throw InvalidInput(fmt::format("{} should be {} = {}, going by the options and other tensors{}",
                                   entry.witness(), axis_names(spec), to_string(wanted), cure));
  }

  // Heads-first tensors can have valid shapes, so the sizes are the only sign of them.
  std::string heads_first_suspicion() const {
    const Entry& entry = *first_along(Axis::query);
    const std::vector<std::string>& dims = entry.spec->dims;
    if (dims.size() != 2 || contents_.settings.has(dims[0]) ||
        contents_.settings.has("descriptor")) {
      return "";
    }
    const int64_t heads = entry.shape[entry.shape.size() - 2];
    const int64_t tokens = entry.shape[format() == Format::bshd ? 1 : 0];
    if (heads <= tokens) return "";
    return fmt::format(
        "{} has more heads ({}) than tokens ({}); if the tensors are heads-first, transpose them "
        "to {}, and if not, confirm it with the attribute {}={}",
        entry.witness(), heads, tokens, axis_names(*entry.spec), dims[0], heads);
  }

  void settle_suspicion(const std::string& suspicion) {
    const int64_t heads = problem_.integer(first_along(Axis::query)->spec->dims[0]);
    // Swapped, grouped key heads look like keys that are a whole factor shorter than the queries.
    const int64_t queries = problem_.layout.axis_length();
    const int64_t keys = problem_.keys().axis_length();
    const bool looks_grouped = format() != Format::thd && !contents_.settings.has("seqlens_k") &&
                               keys > 0 && keys < queries && queries % keys == 0;
    if (heads > kMostPlausibleHeads || looks_grouped) throw InvalidInput(suspicion);
    contents_.notes.push_back(suspicion);
  }

  Contents& contents_;
  Problem& problem_;
  std::vector<Entry> entries_;
  std::vector<StoredArray> arrays_;
};

bool fits_exactly(const AxisOrder& order, Contents contents, Problem problem) try {
  const auto restore = [&](const std::vector<TensorSpec>& specs, StoredTensors& tensors) {
    for (const TensorSpec& spec : specs) {
      if (!tensors.contains(spec.name)) continue;
      const auto restore_each = [&](std::vector<StoredArray>& arrays) {
        for (StoredArray& array : arrays) array.shape = order.restored(array.shape, problem, spec);
      };
      restore_each(tensors[spec.name].whole);
      for (auto& [rank, arrays] : tensors[spec.name].by_rank) restore_each(arrays);
    }
  };
  restore(problem.signature().inputs, contents.inputs);
  restore(problem.signature().outputs, contents.outputs);
  Inference(contents, problem).run();
  return problem.layout.tail == 0;
} catch (const InvalidInput&) {
  return false;
}

}  // namespace

void infer_shapes(Contents& contents, Problem& problem) {
  const Problem options = problem;
  try {
    Inference(contents, problem).run();
  } catch (const InvalidInput& error) {
    std::string message = error.what();
    const char* opening = ". The shapes would fit if the tensors are";
    for (const AxisOrder& order : other_axis_orders(options)) {
      if (!fits_exactly(order, contents, options)) continue;
      message += fmt::format("{} {}", opening, order.description);
      opening = ". Or they may be";
    }
    throw InvalidInput(message);
  }
}

}  // namespace seamcheck::files
