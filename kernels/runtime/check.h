// Argument checks. Files that are compiled with instruction set flags must not include this header,
// because the linker shares its functions between translation units.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#ifdef _MSC_VER
#define WB_COLD __declspec(noinline)
#else
#define WB_COLD __attribute__((cold, noinline))
#endif

// Throws std::invalid_argument unless `condition` holds. The other arguments are concatenated into
// the message, and are evaluated only on failure.
#define WB_REQUIRE(condition, ...)                               \
  do {                                                           \
    if (!(condition)) ::wb::throw_invalid_argument(__VA_ARGS__); \
  } while (false)

namespace wb {

// Formats a number, a string or a std::vector of numbers.
template <class T>
std::string format_value(const T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return std::to_string(value);
  } else if constexpr (std::is_convertible_v<T, std::string>) {
    return value;
  } else {
    std::string items;
    for (const auto& item : value) items += (items.empty() ? "" : ", ") + format_value(item);
    return "[" + items + "]";
  }
}

template <class... Parts>
[[noreturn]] WB_COLD void throw_invalid_argument(Parts... parts) {
  std::string message;
  ((message += format_value(parts)), ...);
  throw std::invalid_argument(message);
}

// `unit` is "features" or "channels". workbench/engines/reference.py raises the same message.
inline void require_input_size(int64_t actual, int64_t expected, const char* unit) {
  WB_REQUIRE(actual == expected, "This layer takes ", expected, " ", unit, ", but its input has ",
             actual, ".");
}

}  // namespace wb
