// Index arithmetic.
#pragma once

#include <algorithm>
#include <cstdint>

namespace wb {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The half-open index range [begin, end).
struct Span {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  // Returns one of `partition_count` consecutive spans of nearly equal size.
  Span get_partition(int64_t index, int64_t partition_count) const {
    return {begin + size() * index / partition_count,
            begin + size() * (index + 1) / partition_count};
  }
};

// Calls body(chunk) on nearly equal chunks of `span`, none longer than `max_size`.
template <class Body>
void for_each_chunk(Span span, int64_t max_size, const Body& body) {
  const int64_t chunk_count = ceil_div(span.size(), max_size);
  for (int64_t index = 0; index < chunk_count; ++index)
    body(span.get_partition(index, chunk_count));
}

// Splits `span`, a range of flattened [outer][inner_size] indices, where the outer index changes.
// Calls body(outer index, span of inner indices) for each part.
template <class Body>
void for_each_segment(Span span, int64_t inner_size, const Body& body) {
  for (int64_t index = span.begin; index < span.end;) {
    const int64_t first = index % inner_size;
    const int64_t count = std::min(inner_size - first, span.end - index);
    body(index / inner_size, Span{first, first + count});
    index += count;
  }
}

}  // namespace wb
