// Vector approximations of elementary functions, accurate to about 1e-5. All propagate NaN.
#pragma once

#include "microkernels/vector/loops.h"

namespace wb {
namespace {

template <class... Coefficients>
WB_INLINE FloatVector evaluate_polynomial(FloatVector x, float constant,
                                          Coefficients... higher_coefficients) {
  if constexpr (sizeof...(higher_coefficients) == 0)
    return splat(constant);
  else
    return mul_add(evaluate_polynomial(x, higher_coefficients...), x, splat(constant));
}

WB_INLINE FloatVector clamp(FloatVector x, float min_value, float max_value) {
  return minimum(splat(max_value), maximum(splat(min_value), x));
}

constexpr float kLog2E = 1.44269504f;

// 2^x, for x in [-127, 127]. The result is exactly 0 at -127.
WB_INLINE FloatVector exp2(FloatVector x) {
  const Int32Vector integer_part = round_to_ints(x);
  const FloatVector mantissa =
      evaluate_polynomial(x - to_floats(integer_part), 1.f, 0.69314697f, 0.24022242f, 0.05550733f,
                          0.00967151f, 0.00132647f);
  return mantissa * as_floats(shift_left(integer_part + splat(127), 23));
}

WB_INLINE FloatVector sigmoid(FloatVector x) {
  return splat(1.f) / (splat(1.f) + exp2(clamp(x * splat(-kLog2E), -100, 100)));
}

WB_INLINE FloatVector tanh(FloatVector x) {
  // Near 0, 2 * sigmoid(2x) - 1 suffers cancellation, so a Taylor series is used there.
  const FloatVector square = x * x;
  const FloatVector series = x * evaluate_polynomial(square, 1.f, -1.f / 3, 2.f / 15, -17.f / 315);
  return select_less(square, splat(0.04f), series,
                     mul_add(sigmoid(x + x), splat(2.f), splat(-1.f)));
}

// relu(x) - |x| * Q(|x|), where Q is the normal tail probability and log2(Q) is nearly polynomial.
WB_INLINE FloatVector gelu(FloatVector x) {
  const FloatVector zero = splat(0.f), t = minimum(splat(6.f), maximum(zero - x, x));
  const FloatVector tail = exp2(evaluate_polynomial(t, -1.00048f, -1.14736993f, -0.468019151f,
                                                    -0.0440763299f, 0.00386561182f));
  return maximum(zero, x) - t * tail;
}

WB_INLINE FloatVector gelu_tanh(FloatVector x) {
  return x * sigmoid(x * evaluate_polynomial(x * x, 1.59576912f, 0.0713548163f));
}

WB_INLINE FloatVector hard_sigmoid(FloatVector x) {
  return clamp(evaluate_polynomial(x, 0.5f, 1.f / 6), 0, 1);
}

}  // namespace
}  // namespace wb
