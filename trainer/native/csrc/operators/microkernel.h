// The register tile, from which matrix products, convolutions and attention are all made.
#pragma once

#include "../simd.h"

namespace trainer::TRAINER_ISA {

// As many sums as fit in the registers beside one row of B and one broadcast from A.
constexpr int kTileRows = 6;
constexpr int kTileVectors = TRAINER_BYTES == 64 ? 4 : 2;
constexpr Index kTileColumns = kTileVectors * kLanes<float>;

// Where a run of terms begins in each operand, and how many terms it has, which may be none.
struct Run { Index a, b, terms; };

// For row r and column n, in this order:
//   sum = the total, over the runs and their terms k, of a[run.a + r a_row + k a_step] * b[run.b + k b_step + n]
//   sum += addend[r addend_row + n], if there is an addend
//   sum = max(sum, 0), if `relu`
//   sum = 0, if there is a gate and gate[r gate_row + n] <= 0
//   c[r c_row + n] = sum
// Nothing else is read or written, and nothing need be aligned. The total starts from zero and takes its terms in order, so
// its bits do not depend on how rows and columns are cut into tiles. To go on with a longer sum, pass `c` as the addend. The
// bits do depend on where that sum is cut, so its blocks must not follow the machine's caches.
struct Tile {
  const float* a;
  Index a_row, a_step;
  const float* b;
  Index b_step;
  float* c;
  Index c_row;
  const Run* runs;
  Index run_count = 1;
  const float* addend = nullptr;  // a bias has an `addend_row` of 0
  Index addend_row = 0;
  const float* gate = nullptr;
  Index gate_row = 0;
  bool relu = false;
  Index b_panel = kTileColumns;  // from one panel of kTileColumns columns of B to the next, which differs if B is packed
};

// Takes any number of rows and columns. It goes down the rows in strips of up to kTileRows, each of which goes along all of B.
// So B should fit in the far cache if there are many.
void multiply(const Tile& tile, Index rows, Index columns);

// The first `count` lanes of a vector, from 1 to all of them. The others are zero when loaded, and their memory is not touched.
class FirstLanes {
 public:
#ifdef TRAINER_HAS_MASKS
  explicit FirstLanes(Index count) : mask_(first_lanes<float>(count)) {}
  TRAINER_INLINE Vec<float> load(const float* from) const { return _mm512_maskz_loadu_ps(mask_, from); }
  TRAINER_INLINE void store(float* to, Vec<float> v) const { _mm512_mask_storeu_ps(to, mask_, v); }

 private:
  __mmask16 mask_;
#elif defined(TRAINER_X86) && TRAINER_BYTES == 32
  explicit FirstLanes(Index count) : mask_(lane_numbers<float>() < int(count)), count_(count) {}
  TRAINER_INLINE Vec<float> load(const float* from) const { return _mm256_maskload_ps(from, (__m256i)mask_); }

  // A masked store is microcoded on AMD's processors, and takes longer than these.
  TRAINER_INLINE void store(float* to, Vec<float> v) const {
    if (count_ == 8) return _mm256_storeu_ps(to, v);
    __m128 rest = _mm256_castps256_ps128(v);
    if (count_ & 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(v, 1);
    if (count_ & 2) std::memcpy(to + (count_ & 4), &rest, 8), rest = _mm_movehl_ps(rest, rest);
    if (count_ & 1) to[count_ - 1] = rest[0];
  }

 private:
  Mask<float> mask_;
  Index count_;
#else
  explicit FirstLanes(Index count) : count_(count) {}

  TRAINER_INLINE Vec<float> load(const float* from) const {
    if constexpr (kLanes<float> != 4) return TRAINER_ISA::load(from, count_);
    else return Vec<float>{from[0], count_ > 1 ? from[1] : 0, count_ > 2 ? from[2] : 0, count_ > 3 ? from[3] : 0};
  }

  TRAINER_INLINE void store(float* to, Vec<float> v) const {
    if constexpr (kLanes<float> != 4) return TRAINER_ISA::store(to, v, count_);
    to[0] = v[0];
    if (count_ > 1) to[1] = v[1];
    if (count_ > 2) to[2] = v[2];
    if (count_ > 3) to[3] = v[3];
  }

 private:
  Index count_;
#endif
};

struct WholeVector {
  static constexpr Index count = kLanes<float>;

  template <class T> TRAINER_INLINE Vec<T> read(const T* from) const { return load(from); }
  template <class T> TRAINER_INLINE void write(T* to, Vec<T> v) const { store(to, v); }
};

// Reads and writes only the first `count` lanes, of four bytes each. The others read as zero.
struct PartVector {
  Index count;

  template <class T>
  TRAINER_INLINE Vec<T> read(const T* from) const { return (Vec<T>)FirstLanes(count).load(reinterpret_cast<const float*>(from)); }
  template <class T>
  TRAINER_INLINE void write(T* to, Vec<T> v) const { FirstLanes(count).store(reinterpret_cast<float*>(to), (Vec<float>)v); }
};

// Calls `visit(first element, WholeVector or PartVector)`.
template <class F>
TRAINER_INLINE void for_each_vector(Index count, F visit) {
  Index c = 0;
  for (; c + kLanes<float> <= count; c += kLanes<float>) visit(c, WholeVector{});
  if (c < count) visit(c, PartVector{count - c});
}

}  // namespace trainer::TRAINER_ISA
