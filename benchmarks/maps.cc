// The C++ baseline: one hash map per table, from id to its last seen and count. Built once for each kind of map.
#include <algorithm>
#include <cstdint>
#include <vector>

struct Seen {
  int64_t time = INT64_MIN, count = 0;
};

#ifdef ABSL
#include <absl/container/flat_hash_map.h>
using Tables = std::vector<absl::flat_hash_map<int64_t, Seen>>;
#else
#include <unordered_map>
using Tables = std::vector<std::unordered_map<int64_t, Seen>>;
#endif

extern "C" {
Tables* create(int64_t tables) { return new Tables(tables); }

void destroy(Tables* tables) { delete tables; }

void observe(Tables* tables, const int64_t* ids, const int64_t* times, int64_t samples) {
  for (auto& table : *tables)
    for (int64_t i = 0; i < samples; i++) {
      Seen& seen = table[*ids++];
      seen.time = std::max(seen.time, *times++);
      seen.count++;
    }
}

int64_t stale(Tables* tables, int64_t cutoff, int64_t* found, bool erase) {
  int64_t total = 0;
  for (auto& table : *tables)
    for (auto at = table.begin(); at != table.end();) {
      auto entry = at++;
      if (entry->second.time >= cutoff) continue;
      found[total++] = entry->first;
      if (erase) table.erase(entry);
    }
  return total;
}
}
