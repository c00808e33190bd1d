// The kernels that involve no other rank.
#include "fused_case.h"
#include "kernels/sum_pieces.h"

using namespace harness;

namespace {

std::string check_epilogue(const FusedCase& shape) {
  const FusedTensors tensors(shape, 0, 1);
  apply_epilogue(tensors.bound(), nullptr);
  tensors.expect_right();
  return tensors.bits();
}

}  // namespace

TEST(kernel_epilogue_matches_the_reference_at_any_alignment) {
  for (DType dtype : kFloatTypes) {
    for (const char* epilogue : kEpilogues) {
      for (size_t width : {5, 64, 8 * 67}) {
        FusedCase shape{dtype, 5, width, epilogue, 0, false, width == 64};
        const std::string aligned = check_epilogue(shape);
        shape.is_skewed = true;
        EXPECT(check_epilogue(shape) == aligned, "alignment to change no bit of ", shape);
      }
    }
  }
}

TEST(kernel_epilogue_takes_wide_rows_and_none) {
  for (size_t width : {8192, 8196, 20001}) check_epilogue({DType::Float32, 2, width, kEpilogues[5]});
  check_epilogue({DType::Float16, 0, 64, kLlama});
  check_epilogue({DType::Float16, 3, 0, kLlama});
}

TEST(kernel_layer_norm_survives_a_large_mean) {
  FusedTensors tensors({DType::Float32, 1, 4, "layer_norm 0"}, 0, 1);
  tensors.input().write({1e6 - 1, 1e6 + 1, 1e6 - 1, 1e6 + 1});
  apply_epilogue(tensors.bound(), nullptr);
  EXPECT(tensors.output().read() == std::vector<double>({-1, 1, -1, 1}), "");
}

TEST(kernel_epilogue_refuses_extras_that_do_not_fit) {
  const auto with = [](const char* epilogue, DType dtype, Extra extra) {
    return [=] { trtc::bind(Epilogue(epilogue), {nullptr, nullptr, dtype, 2, 8, 8}, &extra, nullptr); };
  };
  expect_error("the residual has 8 elements instead of 16",
               with("residual", DType::Float16, {nullptr, DType::Float16, 8}));
  expect_error("the bias is float32, but the sum is float16",
               with("bias", DType::Float16, {nullptr, DType::Float32, 8}));
  expect_error("the weight is bfloat16", with("rms_norm 0 weight", DType::Float16, {nullptr, DType::BFloat16, 8}));
  expect_error("not int32", with("bias", DType::Int32, {nullptr, DType::Int32, 8}));
}

TEST(kernel_sum_of_pieces_matches_a_plain_loop) {
  for (DType dtype : kFloatTypes) {
    for (size_t elements : {1, 7, 8, 1000, 8 * 1024 + 8, 8 * 1024 + 3}) {
      for (int pieces : {1, 2, 3, 8}) {
        // Skipping one element makes the addresses unfit for vectors.
        for (size_t skipped : {0, 1}) {
          std::vector<double> all(skipped + pieces * elements);
          for (size_t i = 0; i < all.size(); ++i) all[i] = (i * (pieces + 2) + i / 3) % 4 - 1.0;
          const Tensor input(dtype, all), output(dtype, elements);
          sum_pieces({input.data() + skipped * size_of(dtype), output.data(), dtype, elements, pieces, 2.0f}, nullptr);
          std::vector<double> want(elements);
          for (size_t i = skipped; i < all.size(); ++i) want[(i - skipped) % elements] += all[i] / 2;
          EXPECT(output.read() == want, name_of(dtype), " ", elements, " x ", pieces);
        }
      }
    }
  }
}

TEST(kernel_sum_of_pieces_is_in_fp32_in_rank_order) {
  const auto sum = [](DType dtype, const std::vector<double>& terms) {
    const Tensor input(dtype, terms), output(dtype, 1);
    sum_pieces({input.data(), output.data(), dtype, 1, static_cast<int>(terms.size()), 1.0f}, nullptr);
    return output.read()[0];
  };
  EXPECT(sum(DType::Float16, {60000, 60000, -60000}) == 60000, "no overflow on the way");
  EXPECT(sum(DType::BFloat16, {256, 1, 1}) == 258, "no rounding on the way");
  EXPECT(sum(DType::Float32, {1e8, 1, -1e8, 1}) == 1, "the order of the ranks");
  expect_error("cannot sum int32", [&] { sum(DType::Int32, {1, 2}); });
}
