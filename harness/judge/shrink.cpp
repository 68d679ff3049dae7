// Greedy descent: take the first simpler case that still fails, until none does.
#include "harness/judge/shrink.hpp"

#include <algorithm>
#include <functional>
#include <set>

#include "cases/fill.hpp"
#include "core/error.hpp"
#include "harness/judge/stopwatch.hpp"

namespace seamcheck {
namespace {

using Edit = std::function<void(Case&)>;

// Smaller values to try, the boldest first.
std::vector<int64_t> smaller_than(int64_t value, int64_t least) {
  std::vector<int64_t> values = {least, least + 1, least + 2, least + 3};
  for (int64_t step = (value - least) / 2; step > 0; step /= 2) values.push_back(value - step);
  std::erase_if(values, [&](int64_t candidate) { return candidate >= value; });
  return values;
}

void for_each_layout(Case& c, const std::function<void(Layout&)>& edit) {
  edit(c.problem.layout);
  if (c.problem.key_layout) edit(*c.problem.key_layout);
}

void pad_least(Case& c) {
  for_each_layout(c, [&](Layout& layout) {
    layout = padded_layout(layout.format, layout.lengths, c.problem.sharding);
  });
}

// Tries an edit with the least padding, and then with the padding as it is.
void add_both(std::vector<Edit>& edits, const Edit& edit) {
  edits.emplace_back([edit](Case& c) {
    edit(c);
    pad_least(c);
  });
  edits.push_back(edit);
}

void add_setting_edits(std::vector<Edit>& edits, const Case& now) {
  edits.insert(
      edits.end(),
      {// Without its earlier calls, a case might fail only by what other cases have left behind.
       [](Case& c) {
         if (c.probe != Probe::history) c.probe = Probe::none;
       },
       [](Case& c) { c.memory = Memory::dense; }, [](Case& c) { c.problem.deterministic = false; },
       [](Case& c) { c.problem.ignored_offsets.clear(); },
       [](Case& c) { c.problem.scheme = Scheme::automatic; },
       [](Case& c) { c.problem.key_layout.reset(); }, [](Case& c) { c.problem.gradients = false; },
       [](Case& c) { c.seed = 0; }, [](Case& c) { c.poison = Poison::nan; },
       [](Case& c) { c.data = fill_names(c.problem.op)[0]; },
       [](Case& c) { c.problem.dtype = parse_case(c.problem.op).problem.dtype; }});
  for (const std::string& name : now.problem.extras) {
    edits.emplace_back([name](Case& c) { c.problem.extras.erase(name); });
  }
}

void add_sharding_edits(std::vector<Edit>& edits, const Case& now) {
  const Sharding& sharding = now.problem.sharding;
  for (const int64_t sp : smaller_than(sharding.sp, 1)) {
    add_both(edits, [sp](Case& c) { c.problem.sharding.sp = static_cast<int>(sp); });
  }
  for (const int64_t cp : smaller_than(sharding.cp, 1)) {
    add_both(edits, [cp](Case& c) { c.problem.sharding.cp = static_cast<int>(cp); });
  }
  add_both(edits, [](Case& c) { c.problem.sharding.partition = Partition::zigzag; });
  add_both(edits, [](Case& c) {
    c.problem.ignored_offsets.clear();
    for_each_layout(c, [](Layout& layout) { layout.format = Format::thd; });
  });
  edits.emplace_back([](Case& c) { for_each_layout(c, [](Layout& layout) { layout.tail = 0; }); });
}

void add_sequence_edits(std::vector<Edit>& edits, const Case& now) {
  const int64_t sequences = now.problem.layout.sequences();
  for (int64_t count = sequences / 2; count > 0 && sequences / count < 64; count /= 2) {
    // From the back, since the sequences that keep their numbers keep their data.
    for (int64_t first = sequences - count; first >= 0; first -= count) {
      add_both(edits, [=](Case& c) {
        for_each_layout(c, [=](Layout& layout) {
          for (auto* list : {&layout.lengths, &layout.padded}) {
            list->erase(list->begin() + first, list->begin() + first + count);
          }
        });
      });
    }
  }
}

void add_length_edits(std::vector<Edit>& edits, const Case& now, bool of_keys) {
  const Layout& layout = of_keys ? now.problem.keys() : now.problem.layout;
  const auto chosen = [of_keys](Case& c) -> Layout& {
    return of_keys ? *c.problem.key_layout : c.problem.layout;
  };
  constexpr int64_t kMostSequences = 64;
  for (int64_t i = 0; i < std::min(layout.sequences(), kMostSequences); ++i) {
    for (const int64_t length : smaller_than(layout.lengths[i], 0)) {
      add_both(edits, [=](Case& c) { chosen(c).lengths[i] = length; });
    }
    const int64_t step = now.expect_refusal ? 1 : now.problem.sharding.length_multiple();
    for (const int64_t steps : smaller_than(layout.padded[i] / step, 0)) {
      edits.emplace_back([=](Case& c) {
        Layout& edited = chosen(c);
        for (int64_t j = 0; j < edited.sequences(); ++j) {
          if (j != i && edited.format == Format::thd) continue;
          edited.padded[j] = steps * step;
          edited.lengths[j] = std::min(edited.lengths[j], steps * step);
        }
      });
    }
  }
}

void add_parameter_edits(std::vector<Edit>& edits, const Case& now) {
  for (const ParameterSpec& spec : now.problem.signature().parameters) {
    const bool is_size = spec.kind == ParameterSpec::Kind::size;
    const bool is_count = is_size || spec.minimum > 0;  // Such as topk.
    if (!is_count || spec.derive != nullptr) {
      edits.emplace_back([&spec](Case& c) { c.problem.parameters.erase(spec.name); });
    }
    if (!is_size && spec.kind != ParameterSpec::Kind::integer) continue;
    const int64_t value = now.problem.integer(spec.name);
    if (!is_count && Value{value} == spec.fallback) continue;
    if (spec.derive != nullptr && Value{value} == spec.derive(now.problem)) continue;
    const int64_t sign = value < 0 ? -1 : 1;
    std::vector<int64_t> values =
        smaller_than(std::abs(std::max(value, -kMaxRows)), is_count ? 1 : 0);
    // Many kernels take multiples of 8 alone.
    if (is_size && value > 8) values.insert(values.begin() + 1, 8);
    for (const int64_t smaller : values) {
      edits.emplace_back([=, &spec](Case& c) { c.problem.parameters[spec.name] = sign * smaller; });
    }
  }
}

std::vector<Edit> edits_of(const Case& now) {
  std::vector<Edit> edits;
  add_sequence_edits(edits, now);
  add_setting_edits(edits, now);
  add_sharding_edits(edits, now);
  add_length_edits(edits, now, false);
  if (now.problem.key_layout) add_length_edits(edits, now, true);
  add_parameter_edits(edits, now);
  return edits;
}

}  // namespace

Case shrink(const Case& failing, const Verdict& failure, CaseRunner& runner, double seconds) {
  const judge::Stopwatch stopwatch;
  std::set<std::string> tried = {describe(failing)};
  Case smallest = failing;
  const auto improves = [&](const Edit& edit) {
    if (stopwatch.seconds() > seconds) return false;
    Case candidate = smallest;
    try {
      edit(candidate);
      if (!tried.insert(describe(candidate)).second) return false;
      candidate = parse_case(describe(candidate));
    } catch (const InvalidInput&) {
      return false;
    }
    const Verdict verdict = runner.judge(candidate);
    if (!verdict.failed() || verdict.kind() != failure.kind()) return false;
    smallest = std::move(candidate);
    return true;
  };
  while (std::ranges::any_of(edits_of(smallest), improves)) {
  }
  return smallest;
}

Verdict explain_shrunk(const Case& smallest, CaseRunner& runner) {
  Verdict verdict = runner.judge(smallest, true);
  if (verdict.diagnosis.cause.empty()) return verdict;
  Case longer = smallest;
  longer.poison = Poison::zero;
  // A multiple of the sharding's own, so that each sequence keeps its padding.
  const int64_t growth =
      4 * smallest.problem.sharding.length_multiple() * smallest.problem.sharding.ranks();
  for_each_layout(longer, [&](Layout& layout) {
    for (int64_t& length : layout.lengths) length += growth;
    for (int64_t& length : layout.padded) length += growth;
  });
  const Verdict second = runner.judge(longer, true);
  if (second.status == Status::fail && second.diagnosis.cause_id != verdict.diagnosis.cause_id) {
    verdict.diagnosis.cause.clear();
    verdict.diagnosis.cause_id.clear();
  }
  return verdict;
}

}  // namespace seamcheck
