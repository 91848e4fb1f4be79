// A CPU allocator for torch that reuses the pages of freed tensors, yet never holds more than the most that
// was in use at one time. So the peak is that of giving memory back at once, without the page faults.

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

namespace {

constexpr size_t kSmallest = 128 << 10;
// A multiple of every page size.
constexpr size_t kPage = 64 << 10;

class Pool {
 public:
  std::mutex mutex;

  char* take(size_t size) {
    std::lock_guard<std::mutex> guard(mutex);
    if (!active_) return nullptr;
    auto fit = by_size_.lower_bound({size, nullptr});
    char* start = fit == by_size_.end() ? fresh(size) : cut(fit->second, size);
    if (start) {
      in_use_[start] = size;
      used_ += size;
      peak_ = std::max(peak_, used_);
    }
    return start;
  }

  bool give_back(char* start) {
    std::lock_guard<std::mutex> guard(mutex);
    auto block = in_use_.extract(start);
    if (!block) return false;
    size_t size = block.mapped();
    used_ -= size;
    if (spare_.count(start + size)) size += remove(start + size);
    auto next = spare_.lower_bound(start);
    if (next != spare_.begin() && std::prev(next)->first + std::prev(next)->second == start) {
      start = std::prev(next)->first;
      size += remove(start);
    }
    add(start, size);
    if (!active_) trim(0);
    return true;
  }

  void activate(bool active) {
    std::lock_guard<std::mutex> guard(mutex);
    active_ = active;
    peak_ = used_;
    trim(0);
  }

 private:
  // Small spare runs go first, so the rest grows towards runs that fit any tensor.
  void trim(size_t allowed) {
    while (spare_bytes_ > allowed) {
      auto [size, start] = *by_size_.begin();
      size = std::min(size, spare_bytes_ - allowed);
      munmap(cut(start, size), size);
    }
  }

  char* fresh(size_t size) {
    trim(peak_ - std::min(peak_, used_ + size));
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    madvise(start, size, MADV_HUGEPAGE);
    return static_cast<char*>(start);
  }

  char* cut(char* start, size_t size) {
    if (size_t rest = remove(start) - size) add(start + size, rest);
    return start;
  }

  void add(char* start, size_t size) {
    spare_[start] = size;
    by_size_.emplace(size, start);
    spare_bytes_ += size;
  }

  size_t remove(char* start) {
    size_t size = spare_.extract(start).mapped();
    by_size_.erase({size, start});
    spare_bytes_ -= size;
    return size;
  }

  std::unordered_map<char*, size_t> in_use_;
  std::map<char*, size_t> spare_;
  std::set<std::pair<size_t, char*>> by_size_;
  size_t used_ = 0, spare_bytes_ = 0, peak_ = 0;
  bool active_ = false;
};

// Never destroyed, since tensors are still freed while the process exits.
Pool& pool = *new Pool;
c10::Allocator& fallback = *c10::GetDefaultCPUAllocator();

void release(void* data) {
  if (!pool.give_back(static_cast<char*>(data))) fallback.raw_deallocate(data);
}

struct PoolAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = size >= kSmallest ? pool.take((size + kPage - 1) / kPage * kPage) : nullptr;
    if (!data) data = fallback.raw_allocate(size);
    return {data, data, release, c10::Device(c10::kCPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

}  // namespace

extern "C" void use_page_pool(bool active) {
  static std::once_flag installed;
  std::call_once(installed, [] {
    // A loader worker must not be forked while another thread holds the lock.
    auto unlock = [] { pool.mutex.unlock(); };
    pthread_atfork([] { pool.mutex.lock(); }, unlock, unlock);
    c10::SetCPUAllocator(new PoolAllocator, 1);
  });
  pool.activate(active);
}
