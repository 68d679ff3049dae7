#include "core/plugin_request.hpp"

#include <fmt/core.h>

#include "core/error.hpp"

namespace seamcheck {
namespace {

DLDataType to_dlpack(DType dtype) {
  DLDataTypeCode code = is_float(dtype) ? kDLFloat : kDLInt;
  if (dtype == DType::bf16) code = kDLBfloat;
  if (dtype == DType::uint8) code = kDLUInt;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

DType from_dlpack(DLDataType type) {
  for (const DType dtype : {DType::bf16, DType::fp16, DType::fp32, DType::fp64, DType::int32,
                            DType::int64, DType::uint8}) {
    const DLDataType known = to_dlpack(dtype);
    if (known.code == type.code && known.bits == type.bits && type.lanes == 1) return dtype;
  }
  throw Unsupported(fmt::format("DLPack type {} of {} bits is unknown", type.code, type.bits));
}

SeamcheckParameter parameter_of(const std::string& name, const Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    return {name.c_str(), SEAMCHECK_INTEGER, *integer, static_cast<double>(*integer), ""};
  }
  if (const auto* real = std::get_if<double>(&value)) {
    return {name.c_str(), SEAMCHECK_REAL, 0, *real, ""};
  }
  return {name.c_str(), SEAMCHECK_WORD, 0, 0, std::get<std::string>(value).c_str()};
}

Value value_of(const SeamcheckParameter& parameter) {
  if (parameter.kind == SEAMCHECK_INTEGER) return parameter.integer;
  if (parameter.kind == SEAMCHECK_REAL) return parameter.real;
  return parameter.word;
}

Layout layout_of(const SeamcheckLayout& from, Format format) {
  Layout layout{.format = format, .lengths = {from.seqlens, from.seqlens + from.sequences}};
  layout.padded.assign(from.sequences, from.axis_length);
  if (format != Format::thd) return layout;
  for (int64_t i = 0; i < from.sequences; ++i) {
    layout.padded[i] = from.cu_seqlens_padded[i + 1] - from.cu_seqlens_padded[i];
  }
  layout.tail = from.axis_length - from.cu_seqlens_padded[from.sequences];
  return layout;
}

TensorRef tensor_of(const DLTensor& from) {
  TensorRef tensor{.data = from.data,
                   .dtype = from_dlpack(from.dtype),
                   .shape = {from.shape, from.shape + from.ndim},
                   .strides = {from.strides, from.strides + from.ndim}};
  if (from.data != nullptr) tensor.data = static_cast<std::byte*>(from.data) + from.byte_offset;
  return tensor;
}

}  // namespace

void OwnedRequest::OwnedLayout::assign(const Layout& from,
                                       const std::vector<int64_t>& ignored_offsets) {
  if (from.padded.size() != from.lengths.size()) {
    throw InvalidInput(fmt::format("there are {} lengths but {} padded lengths",
                                   from.lengths.size(), from.padded.size()));
  }
  const bool packed = from.format == Format::thd;
  offsets = packed ? offsets_of(from.lengths) : ignored_offsets;
  padded_offsets = packed ? offsets_of(from.padded) : ignored_offsets;
  layout = {.sequences = from.sequences(),
            .axis_length = from.axis_length(),
            .seqlens = from.lengths.data(),
            .offset_count = static_cast<int64_t>(offsets.size()),
            .cu_seqlens = offsets.data(),
            .cu_seqlens_padded = padded_offsets.data()};
}

OwnedRequest::OwnedRequest(const Call& call, DLDevice device, const Features& known)
    : format_(to_string(call.problem.layout.format)),
      dtype_(to_string(call.problem.dtype)),
      partition_(to_string(call.problem.sharding.partition)),
      scheme_(to_string(call.problem.scheme)) {
  const Problem& problem = call.problem;
  const Signature& signature = problem.signature();
  queries_.assign(problem.layout, problem.ignored_offsets);
  if (problem.key_layout) keys_.assign(*problem.key_layout, problem.ignored_offsets);

  values_.reserve(signature.parameters.size());  // The words must not move.
  for (const ParameterSpec& spec : signature.parameters) {
    if (!knows_parameter(known, signature, spec)) continue;
    parameters_.push_back(parameter_of(spec.name, values_.emplace_back(problem.value(spec.name))));
  }
  for (const auto& [name, tensor] : call.tensors) {
    const DLTensor described{.data = tensor.data,
                             .device = device,
                             .ndim = static_cast<int>(tensor.shape.size()),
                             .dtype = to_dlpack(tensor.dtype),
                             .shape = const_cast<int64_t*>(tensor.shape.data()),
                             .strides = const_cast<int64_t*>(tensor.strides.data())};
    tensors_.push_back({name.c_str(), described, signature.output(name) != nullptr, 0});
  }
  request_ = {.op = problem.op.c_str(),
              .format = format_.c_str(),
              .dtype = dtype_.c_str(),
              .partition = partition_.c_str(),
              .scheme = scheme_.c_str(),
              .cp = problem.sharding.cp,
              .sp = problem.sharding.sp,
              .rank = call.rank,
              .gradients = problem.gradients,
              .deterministic = problem.deterministic,
              .layout = queries_.layout,
              .key_layout = problem.key_layout ? &keys_.layout : nullptr,
              .parameter_count = parameters_.size(),
              .parameters = parameters_.data(),
              .tensor_count = tensors_.size(),
              .tensors = tensors_.data(),
              .workspace = call.workspace,
              .workspace_bytes = call.workspace_bytes,
              .stream = call.stream};
}

Call call_of(const SeamcheckRequest& request) {
  const Format format = parse_format(request.format);
  Call call{.problem = {.op = request.op,
                        .dtype = parse_dtype(request.dtype),
                        .layout = layout_of(request.layout, format),
                        .sharding = {request.cp, request.sp, parse_partition(request.partition)},
                        .scheme = parse_scheme(request.scheme),
                        .gradients = request.gradients != 0,
                        .deterministic = request.deterministic != 0},
            .rank = request.rank,
            .workspace = request.workspace,
            .workspace_bytes = request.workspace_bytes,
            .stream = request.stream};
  Problem& problem = call.problem;
  if (request.key_layout != nullptr) problem.key_layout = layout_of(*request.key_layout, format);
  if (format != Format::thd) {
    const int64_t* offsets = request.layout.cu_seqlens;
    problem.ignored_offsets.assign(offsets, offsets + request.layout.offset_count);
  }
  for (const SeamcheckParameter& parameter :
       std::span(request.parameters, request.parameter_count)) {
    problem.parameters[parameter.name] = value_of(parameter);
  }
  const Signature& signature = problem.signature();
  for (const SeamcheckTensor& tensor : std::span(request.tensors, request.tensor_count)) {
    call.tensors[tensor.name] = tensor_of(tensor.tensor);
    const TensorSpec* spec =
        tensor.is_output != 0 ? signature.output(tensor.name) : signature.input(tensor.name);
    if (spec != nullptr && spec->optional) problem.extras.insert(tensor.name);
  }
  return call;
}

}  // namespace seamcheck
