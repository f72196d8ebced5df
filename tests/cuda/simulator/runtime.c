/* A CUDA runtime for a machine with no GPU, which is preloaded into the CUDA build of torch.
 *
 * Device memory is host memory. Every stream is as slow as CUDA allows: queued work runs only when
 * something depends on it, and a copy shows on the host only after a wait. So code that lacks a
 * wait sees stale bytes. Kernels cannot be launched; kernels.py computes in their place.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <driver_types.h>

enum { DEVICES = 8, VERSION = 13000 };

/* runtime.py reads these two. */
struct {
    long copies_to_host, bytes_to_host, copies_to_device, bytes_to_device, pageable_copies;
    long waits, registrations, registered_bytes, pinned_bytes;
} simulated_counts;
bool simulated_refuses_registration;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread int current_device;
static __thread cudaError_t last_error;
static bool has_context[DEVICES];

static void unlock(pthread_mutex_t **held) { pthread_mutex_unlock(*held); }
#define LOCKED \
    __attribute__((cleanup(unlock))) pthread_mutex_t *held = &mutex; \
    pthread_mutex_lock(held)

static cudaError_t fail(cudaError_t error) { return last_error = error; }

/* Memory */

typedef struct Region {
    char *start;
    size_t size;
    enum cudaMemoryType type;
    int device;
    struct Region *next;
} Region;

static Region *regions;

static Region *region_at(const void *pointer) {
    const char *address = pointer;
    for (Region *region = regions; region; region = region->next)
        if (region->start <= address && address < region->start + region->size) return region;
    return NULL;
}

static void add_region(void *start, size_t size, enum cudaMemoryType type) {
    Region *region = malloc(sizeof *region);
    *region = (Region){start, size, type, current_device, regions};
    regions = region;
    has_context[current_device] = true;
}

static size_t remove_region(Region *region) {
    Region **link = &regions;
    while (*link != region) link = &(*link)->next;
    *link = region->next;
    size_t size = region->size;
    free(region);
    return size;
}

static cudaError_t allocate(void **start, size_t size, enum cudaMemoryType type) {
    size = size ? size : 1;
    *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*start == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
    add_region(*start, size, type);
    return cudaSuccess;
}

/* Streams and events */

/* The point in a stream after so much work. */
typedef struct CUevent_st {
    struct CUstream_st *stream;
    long position;
} Event;

/* A copy, or else a wait for the event `after`. `held` has bytes that are on their way. */
typedef struct Work {
    char *to, *held;
    const char *from;
    size_t size;
    bool to_host, from_host;
    Event after;
    struct Work *next;
} Work;

/* Of the work that was `queued`, the device has `run` some, and the host has `seen` less. */
typedef struct CUstream_st {
    int device;
    long queued, run, seen;
    Work *first_unseen, *first_unrun, *last;
    struct CUstream_st *next;
} Stream;

static Stream *streams, *default_streams[DEVICES];

static Stream *new_stream(void) {
    Stream *stream = malloc(sizeof *stream);
    *stream = (Stream){.device = current_device, .next = streams};
    has_context[current_device] = true;
    return streams = stream;
}

static Stream *resolve(cudaStream_t stream) {
    if ((size_t)stream > 2) return stream; /* 0, 1 and 2 are names of the default stream. */
    if (!default_streams[current_device]) default_streams[current_device] = new_stream();
    return default_streams[current_device];
}

static Event end_of(Stream *stream) { return (Event){stream, stream->queued}; }

static void enqueue(Stream *stream, Work work) {
    Work *added = memcpy(malloc(sizeof work), &work, sizeof work);
    if (stream->first_unseen) stream->last->next = added;
    else stream->first_unseen = added;
    if (!stream->first_unrun) stream->first_unrun = added;
    stream->last = added;
    stream->queued++;
}

static char *duplicate(const char *bytes, size_t size) { return memcpy(malloc(size), bytes, size); }

static void wait_for(Event event);

/* Have the device reach an event. The host sees nothing of it yet. */
static void run_until(Event event) {
    for (Stream *stream = event.stream; stream && stream->run < event.position; stream->run++) {
        Work *work = stream->first_unrun;
        /* An earlier copy of this stream may be what fills the source. */
        if (work->from_host) wait_for((Event){stream, stream->run});
        run_until(work->after);
        if (work->to_host) work->held = duplicate(work->from, work->size);
        else memmove(work->to, work->from, work->size);
        stream->first_unrun = work->next;
    }
}

static void wait_for(Event event) {
    for (Stream *stream = event.stream; stream && stream->seen < event.position; stream->seen++) {
        run_until((Event){stream, stream->seen + 1});
        Work *work = stream->first_unseen;
        wait_for(work->after);
        if (work->to_host) memcpy(work->to, work->held, work->size);
        stream->first_unseen = work->next;
        free(work->held);
        free(work);
    }
}

/* Streams that copy to the host go first, so that they miss what the others have yet to write. */
static void wait_for_device(int device) {
    for (Stream *stream = streams; stream; stream = stream->next)
        if (stream->device == device && stream->first_unseen && stream->last->to_host)
            wait_for(end_of(stream));
    for (Stream *stream = streams; stream; stream = stream->next)
        if (stream->device == device) wait_for(end_of(stream));
}

static cudaError_t query(Event event) {
    return !event.stream || event.stream->seen >= event.position ? cudaSuccess : cudaErrorNotReady;
}

/* A kernel is about to run on a stream, after all that is queued there. */
void simulated_launch(int device, cudaStream_t stream) {
    LOCKED;
    int before = current_device;
    current_device = device;
    run_until(end_of(resolve(stream)));
    current_device = before;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    LOCKED;
    *stream = new_stream();
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    LOCKED;
    simulated_counts.waits++;
    wait_for(end_of(resolve(stream)));
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
    LOCKED;
    simulated_counts.waits++;
    has_context[current_device] = true;
    wait_for_device(current_device);
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    LOCKED;
    enqueue(resolve(stream), (Work){.after = *event});
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    LOCKED;
    return query(end_of(resolve(stream)));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    LOCKED;
    *event = end_of(resolve(stream));
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    LOCKED;
    simulated_counts.waits++;
    wait_for(*event);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    LOCKED;
    return query(*event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

/* Copies */

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t name) {
    LOCKED;
    Stream *stream = resolve(name);
    Work work = {.to = to, .from = from, .size = size};
    bool is_pageable = !region_at(to) || !region_at(from);
    simulated_counts.pageable_copies += is_pageable;
    if (kind == cudaMemcpyDeviceToHost) {
        simulated_counts.copies_to_host++;
        simulated_counts.bytes_to_host += size;
        work.to_host = true;
    } else if (kind == cudaMemcpyHostToDevice) {
        simulated_counts.copies_to_device++;
        simulated_counts.bytes_to_device += size;
        work.from_host = !is_pageable;
        /* The driver is done with pageable memory when the call returns. */
        if (is_pageable) work.from = work.held = duplicate(from, size);
    }
    enqueue(stream, work);
    if (is_pageable && work.to_host) wait_for(end_of(stream));
    return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device,
                                size_t size, cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

/* Allocation */

cudaError_t cudaMalloc(void **start, size_t size) {
    LOCKED;
    return allocate(start, size, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void **start, size_t size, unsigned flags) {
    LOCKED;
    simulated_counts.pinned_bytes += size;
    return allocate(start, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void *start) {
    LOCKED;
    has_context[current_device] = true;
    Region *region = region_at(start);
    if (!region) return cudaSuccess;
    wait_for_device(region->device);
    munmap(start, remove_region(region));
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *start) { return cudaFree(start); }

cudaError_t cudaHostRegister(void *start, size_t size, unsigned flags) {
    LOCKED;
    if (simulated_refuses_registration) return fail(cudaErrorMemoryAllocation);
    if (region_at(start) || region_at((char *)start + size - 1))
        return fail(cudaErrorHostMemoryAlreadyRegistered);
    simulated_counts.registrations++;
    simulated_counts.registered_bytes += size;
    add_region(start, size, cudaMemoryTypeHost);
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *start) {
    LOCKED;
    Region *region = region_at(start);
    if (!region || region->start != start) return fail(cudaErrorHostMemoryNotRegistered);
    has_context[current_device] = true;
    simulated_counts.registered_bytes -= remove_region(region);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
    LOCKED;
    Region *region = region_at(pointer);
    *found = (struct cudaPointerAttributes){0};
    if (region) found->type = region->type, found->device = region->device;
    return cudaSuccess;
}

/* Devices */

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= DEVICES) return fail(cudaErrorInvalidDevice);
    has_context[current_device = device] = true;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Simulated",
        .major = 9,
        .totalGlobalMem = 64L << 30,
        .multiProcessorCount = 1,
        .warpSize = 32,
    };
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) {
    *unused = *total = 64L << 30;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -3;
    return cudaSuccess;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

static cudaError_t answer(int *place, int value) {
    *place = value;
    return cudaSuccess;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetDevice(int *device) { return answer(device, current_device); }
cudaError_t cudaGetDeviceCount(int *count) { return answer(count, DEVICES); }
cudaError_t cudaDriverGetVersion(int *version) { return answer(version, VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, VERSION); }
cudaError_t cudaDeviceGetAttribute(int *value, int name, int device) { return answer(value, 1); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { return answer(can, 0); }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *value) { return answer(value, 0); }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, int *status) { return answer(status, 0); }
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, int *status) { return answer(status, 0); }
cudaError_t cudaThreadExchangeStreamCaptureMode(int *mode) { return cudaSuccess; }

/* A kernel that slips past kernels.py is an error, and never a silent no-op. */
unsigned __cudaPushCallConfiguration(void) { return fail(cudaErrorNotSupported); }

/* The few calls of the driver and of NCCL that torch makes before any collective */

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { return answer(version, VERSION); }
int ncclGetVersion(int *version) { return answer(version, 23007); }

int cuCtxGetCurrent(void **context) {
    *context = &has_context[current_device];
    return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    return answer(is_active, has_context[device]);
}

static int not_supported(void) { return cudaErrorNotSupported; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, int *status) {
    void *own = dlsym(RTLD_DEFAULT, name);
    *function = own ? own : not_supported;
    return status ? answer(status, cudaDriverEntryPointSuccess) : cudaSuccess;
}
