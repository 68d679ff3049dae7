// What the judge found, as plain data for the reports.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace seamcheck {

enum class Status {
  pass,
  fail,
  unsupported,  // Never a pass.
  error,        // A crash or a hang; it counts as a failure.
  refused,      // A file that could not be judged.
  known,        // A failure that the user has listed.
};

enum class Check {
  value,
  output_padding,  // Zeros were promised.
  nan_padding,     // Wrong with NaN in input padding, yet right with large finite values.
  finite_padding,  // Wrong with finite values in input padding, yet right with zeros.
  guard_band,
  input_changed,
  isolation,
  causality,
  repeat,
  history,  // Wrong after calls that differ only in an option or in the offsets.
  split,    // Wrong when made as two calls that are joined by the state.
  accepted_invalid,
  refused_valid,
};

std::string to_string(Status status);
std::string to_string(Check check);

// Ends the warning on an output whose right value is all but zero.
inline constexpr const char* kProvesLittle = "proves little here: all zeros would pass";

// Stands for the op in a verdict on a whole model, whose `format` is then the way.
inline constexpr const char* kModelOp = "model";

// The worst element of a tensor. What does not apply is -1.
struct Site {
  int64_t sequence = -1;
  int64_t position = -1;  // Or a block's id.
  int64_t rank = -1;
  int64_t row = -1;  // In that rank's tensor.
  int64_t head = -1;
  int64_t channel = -1;
  double got = 0;
  double expected = 0;
  double limit = 0;
};

struct Finding {
  Check check = Check::value;
  std::string tensor;   // May be empty.
  std::string message;  // Complete in itself.
  std::optional<Site> site;
};

// Error over limit for one tensor, by token and head, with the sequences laid end to end. A cell
// holds the worst of the rows and heads that it covers.
struct HeatMap {
  struct Span {
    int64_t begin = 0;  // In rows.
    int64_t end = 0;
    int64_t label = 0;  // The sequence or the rank.
  };

  std::string tensor;
  int64_t rows = 0;
  int64_t heads = 0;
  int64_t rows_per_column = 1;
  int64_t heads_per_line = 1;
  int64_t columns = 0;
  int64_t lines = 0;
  std::vector<float> cells;  // [line][column]. NaN where nothing was judged; may be infinite.
  std::vector<std::string> line_names;  // Of a model: its modules take the place of heads.
  // Each list is left empty if it would be too long to draw.
  std::vector<Span> sequences;
  std::vector<Span> padding;
  std::vector<Span> ranks;
};

struct Diagnosis {
  std::vector<std::string> where;  // The pattern of the wrong values.
  std::vector<std::string> moved;  // Where misplaced tokens came from.
  std::string cause;               // Given only if it reproduces the output.
  std::string cause_id;            // Its stable name, such as "heads_tiled".
};

// The smallest case found that fails in the same way.
struct Shrunk {
  std::string name;
  std::string command;
  std::vector<Finding> findings;
  Diagnosis diagnosis;
};

struct Verdict {
  std::string name;        // A descriptor, or a file's path.
  std::string command;     // Repeats it.
  std::string descriptor;  // The same as `name`, or for a file the shape of its call.
  std::string op;          // These four are empty or 0 for a file that could not be read.
  std::string format;
  std::string dtype;
  int cp = 0;
  std::set<std::string> fitted;  // The keys in which it differs from its case in the matrix.

  Status status = Status::pass;
  std::string reason;  // Unless it passed: why, in one line.
  std::vector<Finding> findings;
  std::vector<std::string> warnings;
  std::vector<std::string> absent;       // Outputs that the implementation did not give.
  std::map<std::string, double> ratios;  // The worst error over limit of each output.
  int64_t sampled_rows = 0;              // 0 if all were judged.
  bool is_invalid_case = false;
  bool has_evidence = false;  // Values were compared, and zeros in their place would have failed.
  double seconds = 0;

  std::optional<std::string> module;  // The first wrong one of a model; "" is the root.
  std::optional<HeatMap> heat_map;
  Diagnosis diagnosis;
  std::optional<Shrunk> shrunk;

  bool failed() const { return status == Status::fail || status == Status::error; }
  double worst_ratio() const;
  // Equal for failures of one kind: the op, and the first finding's check and tensor.
  std::string kind() const;
};

struct Summary {
  int64_t pass = 0;
  int64_t fail = 0;
  int64_t unsupported = 0;
  int64_t error = 0;
  int64_t refused = 0;
  int64_t known = 0;
  int64_t invalid_cases = 0;
  int64_t with_evidence = 0;
  bool has_stale_known = false;
  bool interrupted = false;

  void add(const Verdict& verdict);
  // Refusals prove nothing of a kernel, unless invalid cases are all that was asked for.
  bool lacks_evidence() const;
  // 1 if something failed; else 2 if a file was refused, or the run was cut short or lacks
  // evidence.
  int exit_code() const;
};

struct Report {
  std::string backend;  // Empty when files were checked.
  std::string device;
  double seconds = 0;
  std::vector<Verdict> verdicts;
  // By op: the features, cp sizes and outputs of its matrix that no case judged.
  std::map<std::string, std::vector<std::string>> left_out;
  std::vector<std::string> passed_over;  // What a folder holds that is no case file.
  std::vector<std::string> stale_known;  // Lines of the known failures whose cases all pass.
  bool interrupted = false;

  Summary summary() const;
  // The failures by kind. The first of each is the one that was shrunk and diagnosed.
  std::vector<std::vector<const Verdict*>> failure_groups() const;
};

}  // namespace seamcheck
