// NCCL for ranks that are threads of one process: grouped all-reduces of floats, in place.
#include <barrier>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "../driver/driver.h"

namespace cuda_host {

extern "C" {
CUresult cuEventCreate(Event**, unsigned);
CUresult cuEventDestroy_v2(Event*);
CUresult cuEventRecord(Event*, Stream*);
CUresult cuStreamWaitEvent(Stream*, Event*, unsigned);
}

enum ncclResult : int { NCCL_SUCCESS, NCCL_CUDA_ERROR, NCCL_INVALID_ARGUMENT = 4, NCCL_INVALID_USAGE, NCCL_REMOTE_ERROR };
enum { NCCL_SUM = 0, NCCL_FLOAT = 7 };

struct UniqueId {
    char bytes[128];
};

struct Part {
    float* values;
    size_t count;
};

// One all-reduce, with each rank's buffers. The first stream to reach it sums for all the ranks.
struct Sum {
    std::vector<std::vector<Part>> parts;
    bool done = false;

    bool is_matched() const {
        const auto same = [](const Part& a, const Part& b) { return a.count == b.count; };
        for (const auto& own : parts)
            if (!std::equal(own.begin(), own.end(), parts[0].begin(), parts[0].end(), same)) return false;
        return true;
    }

    void run() {
        if (done) return;
        done = true;
        for (size_t part = 0; part < parts[0].size(); part++)
            for (size_t at = 0; at < parts[0][part].count; at++) {
                float total = 0;
                for (const auto& own : parts) total += own[part].values[at];
                for (const auto& own : parts) own[part].values[at] = total;
            }
    }
};

struct ProcessGroup {
    explicit ProcessGroup(int count) : all(count), arrivals(count) {}
    std::barrier<> all;
    // Where each rank's stream was when it asked for the sum.
    std::vector<Event*> arrivals;
    std::shared_ptr<Sum> sum;
};

struct Communicator {
    Context* context;
    std::shared_ptr<ProcessGroup> ranks;
    int rank;
    Event* arrival;
};

namespace {

thread_local struct {
    bool open;
    Communicator* communicator;
    Stream* stream;
    std::vector<Part> parts;
} group;

} // namespace

extern "C" {

ncclResult ncclGetVersion(int* version) {
    *version = 22809;
    return NCCL_SUCCESS;
}

// A rank is lost while the emulator is told that `ncclAllReduce` is broken.
ncclResult ncclCommGetAsyncError(Communicator* communicator, ncclResult* error) {
    const std::lock_guard lock(big_lock);
    REQUIRE(live<Communicator>().contains(communicator), NCCL_INVALID_ARGUMENT, "no live communicator");
    const bool lost = communicator->ranks->sum && settings().broken_kernel == "ncclAllReduce";
    *error = lost ? NCCL_REMOTE_ERROR : NCCL_SUCCESS;
    return NCCL_SUCCESS;
}

ncclResult ncclGetUniqueId(UniqueId* id) {
    static unsigned long long made;
    const std::lock_guard lock(big_lock);
    *id = {};
    memcpy(id->bytes, &++made, sizeof made);
    return NCCL_SUCCESS;
}

ncclResult ncclCommInitRank(Communicator** communicator, int count, UniqueId id, int rank) {
    static auto& process_groups = *new std::map<std::string, std::shared_ptr<ProcessGroup>>;
    const std::string key(id.bytes, sizeof id.bytes);
    REQUIRE(key.find_first_not_of('\0') != key.npos, NCCL_INVALID_ARGUMENT, "the id is not rank 0's");
    REQUIRE(rank >= 0 && rank < count, NCCL_INVALID_ARGUMENT, "rank %d is not one of %d", rank, count);
    Event* arrival;
    if (cuEventCreate(&arrival, CU_EVENT_DISABLE_TIMING)) return NCCL_CUDA_ERROR;
    {
        const std::lock_guard lock(big_lock);
        const auto& ranks =
            process_groups.try_emplace(key, std::make_shared<ProcessGroup>(count)).first->second;
        ranks->arrivals.at(rank) = arrival;
        *communicator = create(Communicator{current_context, ranks, rank, arrival});
    }
    (*communicator)->ranks->all.arrive_and_wait();
    return NCCL_SUCCESS;
}

ncclResult ncclCommAbort(Communicator* communicator) {
    if (cuEventDestroy_v2(communicator->arrival)) return NCCL_CUDA_ERROR;
    const std::lock_guard lock(big_lock);
    destroy(communicator);
    return NCCL_SUCCESS;
}

ncclResult ncclGroupStart() {
    REQUIRE(!group.open, NCCL_INVALID_USAGE, "the emulator nests no groups");
    group = {true, nullptr, nullptr, {}};
    return NCCL_SUCCESS;
}

ncclResult ncclAllReduce(const float* from, float* to, size_t count, int type, int operation,
                         Communicator* communicator, Stream* stream) {
    const std::lock_guard lock(big_lock);
    if (check_context() || check_handle(communicator, "communicator")) return NCCL_INVALID_ARGUMENT;
    REQUIRE(group.open && from == to && type == NCCL_FLOAT && operation == NCCL_SUM, NCCL_INVALID_USAGE,
            "the emulator only sums floats in place, within a group");
    REQUIRE(is_device_memory(to, count * sizeof(float)), NCCL_INVALID_ARGUMENT,
            "%zu floats at %p are not within a device allocation", count, (void*)to);
    group.communicator = communicator, group.stream = stream;
    group.parts.push_back({to, count});
    return NCCL_SUCCESS;
}

// It waits for the other ranks' calls, but for no stream: the sum too runs as late as it may.
ncclResult ncclGroupEnd() {
    REQUIRE(group.open, NCCL_INVALID_USAGE, "no group is open");
    group.open = false;
    if (group.parts.empty()) return NCCL_SUCCESS;
    const Communicator& own = *group.communicator;
    ProcessGroup& ranks = *own.ranks;
    if (own.rank == 0)
        ranks.sum = std::make_shared<Sum>(std::vector<std::vector<Part>>(ranks.arrivals.size()));
    ranks.all.arrive_and_wait();
    const auto sum = ranks.sum;
    sum->parts[own.rank] = group.parts;
    bool failed = cuEventRecord(own.arrival, group.stream);
    ranks.all.arrive_and_wait();
    for (Event* arrival : ranks.arrivals) failed |= bool(cuStreamWaitEvent(group.stream, arrival, 0));
    ranks.all.arrive_and_wait();
    REQUIRE(sum->is_matched(), NCCL_INVALID_USAGE, "the ranks' sums differ in size");
    const std::lock_guard lock(big_lock);
    return failed || submit(group.stream, [sum] { sum->run(); }) ? NCCL_CUDA_ERROR : NCCL_SUCCESS;
}

const char* ncclGetErrorString(ncclResult result) {
    if (result == NCCL_SUCCESS) return "no error";
    if (result == NCCL_REMOTE_ERROR) return "remote process exited or there was a network error";
    return result == NCCL_CUDA_ERROR ? "unhandled cuda error" : "invalid usage";
}

} // extern "C"
} // namespace cuda_host
