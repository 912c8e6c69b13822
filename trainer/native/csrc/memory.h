// Aligned memory, and the sizes of the caches that it passes through.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <new>

#include "simd.h"

namespace trainer::TRAINER_ISA {

// In bytes, for one core. Block sizes follow from these, and no result does.
struct Caches {
  Index near = 32 << 10, far = 512 << 10;

  static const Caches& get() {
    static const Caches caches = [] {
      Caches found;
#ifdef _SC_LEVEL2_CACHE_SIZE
      found.near = std::clamp<Index>(sysconf(_SC_LEVEL1_DCACHE_SIZE), found.near, 64 << 10);
      if (const Index size = sysconf(_SC_LEVEL2_CACHE_SIZE); size > 0) found.far = std::clamp<Index>(size, 256 << 10, 2 << 20);
#endif
      return found;
    }();
    return caches;
  }
};

// It only grows, and growing discards the contents.
template <class T>
class Buffer {
 public:
  T* reserve(Index size) {
    if (size > size_) {
      constexpr std::size_t kHugePage = 2 << 20;
      const std::size_t bytes = size * sizeof(T);
      const std::align_val_t alignment{bytes >= kHugePage / 2 ? kHugePage : 64};
      data_.reset();
      size_ = 0;
      const std::size_t whole = round_up(bytes, Index(alignment));
      data_ = {static_cast<T*>(::operator new(whole, alignment)), Free{alignment}};
#ifdef MADV_HUGEPAGE
      if (bytes >= kHugePage / 2) madvise(data_.get(), whole, MADV_HUGEPAGE);
#endif
      std::memset(data_.get(), 0, bytes);
      size_ = size;
    }
    return data_.get();
  }
  T* data() const { return data_.get(); }

 private:
  struct Free {
    std::align_val_t alignment;
    void operator()(T* p) const { ::operator delete(p, alignment); }
  };
  std::unique_ptr<T, Free> data_{nullptr, Free{}};
  Index size_ = 0;
};

}  // namespace trainer::TRAINER_ISA
