// portable.update in one pass over the memory. See portable.py for the code and the names.
#include <algorithm>
#include <cmath>
#include <cstdint>

namespace {

constexpr int64_t kBlock = 64;
constexpr uint32_t kWeightStride = 0x6A09E667;

struct Numbers {
  float factor, decay, keep, beta1, rest1, beta2, rest2, rate, correction, eps;
};

inline void update_block(const int length, float* __restrict weight, const float* __restrict gradient,
                         int8_t* __restrict first, uint8_t* __restrict second, float& first_size, float& second_size,
                         const Numbers n, const uint32_t phase) {
  float means[kBlock], roots[kBlock], largest_mean = 0, largest_root = 0;
  const float first_unit = first_size / (127 * 127), second_unit = second_size / (255 * 255);
#pragma omp simd reduction(max : largest_mean, largest_root)
  for (int i = 0; i < length; i++) {
    const float slope = n.factor * gradient[i] + n.decay * weight[i];
    const float a = first[i], b = second[i], before = b * b * second_unit;
    const float mean = n.beta1 * (a * std::fabs(a) * first_unit) + n.rest1 * slope;
    const float root = std::sqrt(n.beta2 * (before * before) + n.rest2 * (slope * slope));
    weight[i] = weight[i] * n.keep - n.rate * mean / (root * n.correction + n.eps);
    means[i] = mean;
    roots[i] = root;
    largest_mean = std::fmax(largest_mean, std::fabs(mean));
    largest_root = std::fmax(largest_root, root);
  }
  first_size = largest_mean;
  second_size = largest_root;
  const float per_mean = 1 / std::fmax(largest_mean, 1e-30f), per_root = 1 / std::fmax(largest_root, 1e-30f);
#pragma omp simd
  for (int i = 0; i < length; i++) {
    const float dither = (int32_t((phase + uint32_t(i) * kWeightStride) >> 20) + 0.5f) / 4096;
    const int32_t a = std::min(int32_t(std::sqrt(std::fabs(means[i]) * per_mean) * 127 + dither), 127);
    const int32_t b = std::min(int32_t(std::sqrt(roots[i] * per_root) * 255 + dither), 255);
    first[i] = means[i] < 0 ? -a : a;
    second[i] = std::max(b, int32_t(roots[i] > 0));
  }
}

}  // namespace

extern "C" void update(int64_t length, int64_t lead, float* weight, const float* gradient, int8_t* first,
                       uint8_t* second, float* first_sizes, float* second_sizes, const Numbers* numbers,
                       uint32_t phase, int threads) {
  const int64_t blocks = (lead + length + kBlock - 1) / kBlock;
#pragma omp parallel for num_threads(threads) if (threads > 1 && blocks > 512)
  for (int64_t block = 0; block < blocks; block++) {
    const int64_t start = std::max<int64_t>(block * kBlock - lead, 0);
    const int count = std::min((block + 1) * kBlock - lead, length) - start;
    const auto run = [&](int known) {
      update_block(known, weight + start, gradient + start, first + start, second + start, first_sizes[block],
                   second_sizes[block], *numbers, phase + uint32_t(start) * kWeightStride);
    };
    // With a constant length, the compiler keeps a block in registers.
    count == kBlock ? run(kBlock) : run(count);
  }
}
