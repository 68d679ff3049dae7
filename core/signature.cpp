#include "core/signature.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <cmath>

#include "core/error.hpp"
#include "core/text.hpp"

namespace seamcheck {
namespace {

std::vector<std::string> scheme_names() {
  return {"auto", "ring", "all_gather", "all_to_all", "state_passing"};
}

template <class List, class Named = typename List::value_type>
const Named* find_named(const List& list, std::string_view name) {
  const auto found =
      std::find_if(list.begin(), list.end(), [&](const Named& item) { return item.name == name; });
  return found == list.end() ? nullptr : &*found;
}

}  // namespace

Dim::Dim(std::string_view text) {
  if (std::isdigit(static_cast<unsigned char>(text[0])) != 0) {
    offset = parse_integer("a dimension", text);
    return;
  }
  const std::size_t sign = text.find_first_of("-/");
  parameter = text.substr(0, sign);
  if (sign == std::string_view::npos) return;
  const int64_t number = parse_integer("a dimension", text.substr(sign + 1));
  if (text[sign] == '/') divisor = number;
  if (text[sign] == '-') offset = -number;
}

std::string to_string(const Value& value) {
  return std::visit([](const auto& held) { return fmt::format("{}", held); }, value);
}

Value ParameterSpec::parse(std::string_view text) const {
  switch (kind) {
    case Kind::flag:
      return int64_t{parse_flag(name, text)};
    case Kind::word:
      return choices[parse_choice(name, text, choices)];
    case Kind::real: {
      const double real = parse_real(name, text);
      if (!std::isfinite(real)) throw InvalidInput(fmt::format("{} must be finite", name));
      return real;
    }
    case Kind::number: {
      const double real = parse_real(name, text);
      const bool digits = text.find_first_not_of("+-0123456789 ") == std::string_view::npos;
      const bool whole =
          digits ? std::abs(real) <= 0x1p63 : std::abs(real) <= 0x1p53 && real == std::floor(real);
      const bool negative_zero = real == 0 && std::signbit(real);
      return whole && !negative_zero ? Value{parse_integer(name, text)} : Value{real};
    }
    default: {
      const int64_t integer = parse_integer(name, text);
      if (integer >= minimum) return integer;
      throw InvalidInput(fmt::format("{} must be at least {}, not {}", name, minimum, integer));
    }
  }
}

std::string to_string(Scheme scheme) { return scheme_names()[static_cast<int>(scheme)]; }

Scheme parse_scheme(std::string_view text) {
  return static_cast<Scheme>(parse_choice("scheme", text, scheme_names()));
}

const ParameterSpec* Signature::parameter(std::string_view parameter_name) const {
  return find_named(parameters, parameter_name);
}

const TensorSpec* Signature::input(std::string_view tensor_name) const {
  return find_named(inputs, tensor_name);
}

const TensorSpec* Signature::output(std::string_view tensor_name) const {
  return find_named(outputs, tensor_name);
}

bool Signature::has_gradients() const {
  return std::any_of(outputs.begin(), outputs.end(),
                     [](const TensorSpec& spec) { return spec.is_gradient(); });
}

const Signature& signature_of(std::string_view op) {
  if (const Signature* found = find_named(signatures(), op)) return *found;
  std::vector<std::string> names;
  for (const Signature& signature : signatures()) names.push_back(signature.name);
  return signatures()[parse_choice("op", op, names)];
}

}  // namespace seamcheck
