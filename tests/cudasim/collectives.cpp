// NCCL's collectives. Like the real ones they return at once, and do their work when their stream reaches them.
// Every rank receives every other's bytes and works out its own result.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "communicators.h"
#include "sim.h"

namespace {

using sim::Contributions;

// The upper half of a float.
struct Bfloat16 {
  uint16_t bits;

  Bfloat16(float value) {
    auto all = std::bit_cast<uint32_t>(value);
    bits = (all + 0x7fff + (all >> 16 & 1)) >> 16;  // rounds to the nearest, and a tie to the even one
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

struct Reduction {
  size_t first;  // the first element that this rank keeps
  size_t count;
  ncclRedOp_t op;
  double factor;  // of a pre-multiplied sum
};

template <class Number>
Number combine(ncclRedOp_t op, Number left, Number right) {
  switch (op) {
    case ncclMax:
      return std::max(left, right);
    case ncclMin:
      return std::min(left, right);
    case ncclProd:
      return left * right;
    default:
      return left + right;
  }
}

// Combines in the order of the ranks, so that all get the same bits, and in the type `Wide`.
template <class Element, class Wide>
void reduce_as(const Contributions& contributions, const Reduction& reduction, void* to) {
  for (size_t i = 0; i < reduction.count; i++) {
    auto element_of = [&](size_t rank) -> Wide {
      return reinterpret_cast<const Element*>(contributions[rank].data())[reduction.first + i];
    };
    Wide result = element_of(0);
    for (size_t rank = 1; rank < contributions.size(); rank++) {
      result = combine(reduction.op, result, element_of(rank));
    }
    if (reduction.op == ncclAvg) {
      result /= Wide(contributions.size());
    } else if (reduction.op >= ncclNumOps) {
      result = Wide(result * reduction.factor);
    }
    static_cast<Element*>(to)[i] = result;
  }
}

struct DataType {
  size_t bytes;
  void (*reduce)(const Contributions&, const Reduction&, void* to);
};

// In the order of ncclDataType_t.
constexpr DataType DATA_TYPES[] = {
    {1, reduce_as<int8_t, long>},
    {1, reduce_as<uint8_t, long>},
    {4, reduce_as<int32_t, long>},
    {4, reduce_as<uint32_t, long>},
    {8, reduce_as<int64_t, long>},
    {8, reduce_as<uint64_t, uint64_t>},
    {2, reduce_as<_Float16, float>},
    {4, reduce_as<float, float>},
    {8, reduce_as<double, double>},
    {2, reduce_as<Bfloat16, float>},
    {1, nullptr},  // the two 8-bit floats can be moved, but not reduced
    {1, nullptr},
};

double read_scalar(const void* scalar, ncclDataType_t type) {
  switch (type) {
    case ncclDouble:
      return *static_cast<const double*>(scalar);
    case ncclFloat:
      return *static_cast<const float*>(scalar);
    case ncclHalf:
      return float(*static_cast<const _Float16*>(scalar));
    default:
      return float(*static_cast<const Bfloat16*>(scalar));
  }
}

// `finish` writes this rank's result. It is not called if the exchange fails.
ncclResult_t queue_collective(const char* name, const void* from, size_t count, ncclDataType_t type, ncclComm* comm,
                              cudaStream_t stream, std::function<void(const Contributions&)> finish) {
  size_t size = count * DATA_TYPES[type].bytes;
  auto description = std::string(name) + " of " + std::to_string(size) + " bytes";
  long call = comm->calls_issued++;
  sim::enqueue(sim::stream_of(stream, comm->device), [=] {
    auto contributions = sim::exchange(comm, call, description, from, size);
    if (!contributions.empty()) {
      finish(contributions);
    }
  });
  return ncclSuccess;
}

// The `finish` of a reduction that writes `count` elements to `to`, or none if that is null.
auto reducer(void* to, size_t first, size_t count, ncclDataType_t type, ncclRedOp_t op, const ncclComm* comm) {
  double factor = op >= ncclNumOps ? comm->factors[op - ncclNumOps] : 1;
  Reduction reduction{first, count, op, factor};
  return [=](const Contributions& contributions) {
    if (to) {
      DATA_TYPES[type].reduce(contributions, reduction, to);
    }
  };
}

}  // namespace

extern "C" {

// No collective blocks its caller, so a group has nothing to put off.
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* out, void* factor, ncclDataType_t type, ncclScalarResidence_t,
                                      ncclComm_t comm) {
  *out = ncclRedOp_t(ncclNumOps + comm->factors.size());
  comm->factors.push_back(read_scalar(factor, type));
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return queue_collective("all_reduce", from, count, type, comm, stream, reducer(to, 0, count, type, op, comm));
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  auto finish = reducer(comm->rank == root ? to : nullptr, 0, count, type, op, comm);
  return queue_collective("reduce", from, count, type, comm, stream, finish);
}

// `count` is the size of one rank's share.
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  auto finish = reducer(to, count * comm->rank, count, type, op, comm);
  return queue_collective("reduce_scatter", from, count * comm->ranks, type, comm, stream, finish);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return queue_collective("all_gather", from, count, type, comm, stream, [to](const Contributions& contributions) {
    auto* next = static_cast<char*>(to);
    for (auto& bytes : contributions) {
      next += bytes.copy(next, bytes.size());
    }
  });
}

// Only the root has a valid `from`. The others contribute their `to`, which nobody uses.
ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  const void* mine = comm->rank == root ? from : to;
  return queue_collective("broadcast", mine, count, type, comm, stream, [=](const Contributions& contributions) {
    auto& bytes = contributions[root];
    bytes.copy(static_cast<char*>(to), bytes.size());
  });
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

// Not simulated. These must still be defined, or the real library would be handed our communicators.
ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return ncclInvalidUsage; }
ncclResult_t ncclRecv(void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return ncclInvalidUsage; }
ncclResult_t ncclAlltoAll(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t) {
  return ncclInvalidUsage;
}

}  // extern "C"
