// Streams, events and graphs. Work runs as late as it may, when something waits for it, so that a missing
// wait gives a wrong result.
#include <chrono>
#include <deque>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "driver.h"

namespace cuda_host {

using Recording = std::shared_ptr<std::vector<Work>>;

struct Capture {
    int mode;
    std::thread::id thread = std::this_thread::get_id();
    Recording recording = std::make_shared<std::vector<Work>>();
    bool spoiled = false;
};

struct Stream {
    Context* context;
    bool blocking, legacy = false, was_asked = false;
    std::deque<Work> queue = {};
    std::optional<Capture> capture = {};
};

// One recording of an event. It has a time once its stream has reached it.
struct Mark {
    Stream* stream;
    std::optional<std::chrono::steady_clock::time_point> time = {};
};

struct Event {
    Context* context;
    bool timed;
    std::shared_ptr<Mark> mark = {};
};

struct Graph {
    Context* context;
    Recording recording;
};
struct GraphExec : Graph {};

namespace {

constexpr size_t MAX_QUEUED = 1024;

void run_next(Stream* stream) {
    const Work work = std::move(stream->queue.front());
    stream->queue.pop_front();
    work();
}

void finish(Stream* stream) {
    while (!stream->queue.empty()) run_next(stream);
}

void reach(const std::shared_ptr<Mark>& mark) {
    while (mark && !mark->time) run_next(mark->stream);
}

CUresult spoil(Capture& capture, const char* action) {
    capture.spoiled = true;
    explain("%s during a stream capture", action);
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

// Checks the handle, and replaces a null one, or CU_STREAM_LEGACY, with the context's legacy stream.
CUresult resolve(Stream*& stream) {
    if (size_t(stream) > 1) return check_handle(stream, "stream");
    for (Stream* other : live<Stream>())
        if (other->legacy && other->context == current_context) stream = other;
    if (size_t(stream) <= 1) stream = create(Stream{current_context, true, true});
    return CUDA_SUCCESS;
}

// The legacy stream and the blocking streams wait for each other.
CUresult order_with_legacy(Stream* stream) {
    if (!stream->blocking) return CUDA_SUCCESS;
    for (Stream* other : live<Stream>()) {
        if (other->context != stream->context || !other->blocking || other->legacy == stream->legacy)
            continue;
        if (other->capture) {
            spoil(*other->capture, "using the legacy stream");
            return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
        }
        finish(other);
    }
    return CUDA_SUCCESS;
}

} // namespace

CUresult submit(Stream* stream, Work work) {
    TRY(resolve(stream));
    if (stream->capture) {
        if (stream->capture->spoiled) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
        stream->capture->recording->push_back(std::move(work));
        return CUDA_SUCCESS;
    }
    TRY(order_with_legacy(stream));
    stream->queue.push_back(std::move(work));
    if (stream->queue.size() > MAX_QUEUED) run_next(stream);
    return CUDA_SUCCESS;
}

CUresult wait_for(Stream* stream) {
    TRY(resolve(stream));
    if (stream->capture) return spoil(*stream->capture, "waiting");
    TRY(check_not_capturing("waiting"));
    TRY(order_with_legacy(stream));
    counter("waits")++;
    finish(stream);
    return CUDA_SUCCESS;
}

bool is_capturing(Stream* stream) { return live<Stream>().contains(stream) && stream->capture; }

CUresult check_not_capturing(const char* action) {
    for (Stream* stream : live<Stream>()) {
        if (!stream->capture || stream->capture->mode == CU_CAPTURE_RELAXED) continue;
        Capture& capture = *stream->capture;
        if (capture.mode == CU_CAPTURE_GLOBAL || capture.thread == std::this_thread::get_id())
            return spoil(capture, action);
    }
    return CUDA_SUCCESS;
}

CUresult spoil_all_captures() {
    CUresult result = CUDA_SUCCESS;
    for (Stream* stream : live<Stream>())
        if (stream->context == current_context && stream->capture)
            result = spoil(*stream->capture, "waiting for the whole context");
    return result;
}

void finish_all_work() {
    for (Stream* stream : live<Stream>()) finish(stream);
}

extern "C" {

CUresult cuCtxSynchronize() {
    ENTER();
    TRY(spoil_all_captures());
    counter("waits")++;
    for (Stream* stream : live<Stream>())
        if (stream->context == current_context) finish(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(Stream** stream, unsigned flags) {
    ENTER();
    REQUIRE(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "unknown stream flags %u", flags);
    *stream = create(Stream{current_context, flags == 0});
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(Stream* stream) {
    ENTER();
    TRY(check_handle(stream, "stream"));
    finish(stream);
    destroy(stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(Stream* stream) {
    ENTER();
    return wait_for(stream);
}

// A stream is busy when it is first asked, and then done.
CUresult cuStreamQuery(Stream* stream) {
    ENTER();
    TRY(resolve(stream));
    if (!stream->queue.empty() && (stream->was_asked = !stream->was_asked)) return CUDA_ERROR_NOT_READY;
    return wait_for(stream);
}

CUresult cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    ENTER();
    REQUIRE(live<Event>().contains(event), CUDA_ERROR_INVALID_HANDLE, "%p is no live event", (void*)event);
    REQUIRE(!is_capturing(stream), CUDA_ERROR_NOT_SUPPORTED, "the emulator captures no events");
    return submit(stream, [mark = event->mark] { reach(mark); });
}

CUresult cuEventCreate(Event** event, unsigned flags) {
    ENTER();
    *event = create(Event{current_context, !(flags & CU_EVENT_DISABLE_TIMING)});
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(Event* event) {
    ENTER();
    TRY(check_handle(event, "event"));
    destroy(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(Event* event, Stream* stream) {
    ENTER();
    TRY(check_handle(event, "event"));
    TRY(resolve(stream));
    REQUIRE(!stream->capture, CUDA_ERROR_NOT_SUPPORTED, "the emulator captures no events");
    const auto mark = std::make_shared<Mark>(Mark{stream});
    TRY(submit(stream, [mark] { mark->time = std::chrono::steady_clock::now(); }));
    event->mark = mark;
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(Event* event) {
    ENTER();
    TRY(check_handle(event, "event"));
    TRY(check_not_capturing("waiting"));
    counter("waits")++;
    reach(event->mark);
    return CUDA_SUCCESS;
}

// The GPU is always done by the time that it is asked.
CUresult cuEventQuery(Event* event) {
    ENTER();
    TRY(check_handle(event, "event"));
    TRY(check_not_capturing("querying an event"));
    reach(event->mark);
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime_v2(float* milliseconds, Event* start, Event* end) {
    ENTER();
    for (Event* event : {start, end}) {
        TRY(check_handle(event, "event"));
        REQUIRE(event->timed && event->mark, CUDA_ERROR_INVALID_HANDLE, "the event is untimed or unrecorded");
        if (!event->mark->time) return CUDA_ERROR_NOT_READY;
    }
    *milliseconds = std::chrono::duration<float, std::milli>(*end->mark->time - *start->mark->time).count();
    return CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    return cuEventElapsedTime_v2(milliseconds, start, end);
}

CUresult cuStreamBeginCapture_v2(Stream* stream, int mode) {
    ENTER();
    TRY(resolve(stream));
    REQUIRE(unsigned(mode) <= CU_CAPTURE_RELAXED, CUDA_ERROR_INVALID_VALUE, "unknown capture mode %d", mode);
    REQUIRE(!stream->legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the legacy stream can't be captured");
    REQUIRE(!stream->capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
    stream->capture = Capture{mode};
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(Stream* stream, Graph** graph) {
    ENTER();
    TRY(resolve(stream));
    REQUIRE(stream->capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    const Capture capture = *stream->capture;
    if (capture.mode != CU_CAPTURE_RELAXED && capture.thread != std::this_thread::get_id())
        return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    stream->capture.reset();
    *graph = capture.spoiled ? nullptr : create(Graph{current_context, capture.recording});
    return capture.spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

// The status is 0 for none, 1 for active and 2 for invalidated.
CUresult cuStreamIsCapturing(Stream* stream, int* status) {
    ENTER();
    TRY(resolve(stream));
    *status = stream->capture ? 1 + stream->capture->spoiled : 0;
    return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(GraphExec** executable, Graph* graph, unsigned long long) {
    ENTER();
    TRY(check_handle(graph, "graph"));
    *executable = create(GraphExec{*graph});
    counter("graphs_made")++;
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(GraphExec* executable, Stream* stream) {
    ENTER();
    TRY(check_handle(executable, "executable graph"));
    if (is_capturing(stream)) return spoil(*stream->capture, "launching a graph");
    counter("graph_launches")++;
    return submit(stream, [recording = executable->recording] {
        for (const Work& work : *recording) work();
    });
}

CUresult cuGraphExecDestroy(GraphExec* executable) {
    ENTER();
    TRY(check_handle(executable, "executable graph"));
    counter("graphs_destroyed")++;
    destroy(executable);
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(Graph* graph) {
    ENTER();
    TRY(check_handle(graph, "graph"));
    destroy(graph);
    return CUDA_SUCCESS;
}

} // extern "C"
} // namespace cuda_host
