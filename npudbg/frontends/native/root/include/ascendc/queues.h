// Flags, barriers, queues, and the pipe object that gives out on-chip memory.
#pragma once

#include "tensors.h"

enum pipe_t { PIPE_S, PIPE_MTE2, PIPE_MTE1, PIPE_M, PIPE_V, PIPE_FIX, PIPE_MTE3, PIPE_ALL }; // As npudbg numbers them.
enum event_t { EVENT_ID0, EVENT_ID1, EVENT_ID2, EVENT_ID3, EVENT_ID4, EVENT_ID5, EVENT_ID6, EVENT_ID7 };

inline void set_flag(pipe_t source, pipe_t target, int id, NPUDBG_HERE) {
    npudbg_flag(here.as("set_flag"), true, source, target, id);
}
inline void wait_flag(pipe_t source, pipe_t target, int id, NPUDBG_HERE) {
    npudbg_flag(here.as("wait_flag"), false, source, target, id);
}
inline void pipe_barrier(pipe_t pipe, NPUDBG_HERE) {
    npudbg_barrier(here.as("PipeBarrier"), pipe == PIPE_ALL ? PIPE_S : pipe);
}

namespace AscendC {
#define NPUDBG_EVENT(source, target) source##_##target = PIPE_##source * 8 + PIPE_##target
#define NPUDBG_EVENTS_OF(source)                                                                              \
    NPUDBG_EVENT(source, S), NPUDBG_EVENT(source, MTE2), NPUDBG_EVENT(source, MTE1), NPUDBG_EVENT(source, M), \
        NPUDBG_EVENT(source, V), NPUDBG_EVENT(source, FIX), NPUDBG_EVENT(source, MTE3)
enum class HardEvent : uint8_t {
    NPUDBG_EVENTS_OF(S),
    NPUDBG_EVENTS_OF(MTE2),
    NPUDBG_EVENTS_OF(MTE1),
    NPUDBG_EVENTS_OF(M),
    NPUDBG_EVENTS_OF(V),
    NPUDBG_EVENTS_OF(FIX),
    NPUDBG_EVENTS_OF(MTE3),
    MAX = 64
};
using TEventID = int8_t;

template <HardEvent event>
inline void SetFlag(int32_t id, NPUDBG_HERE) {
    npudbg_flag(here.as("SetFlag"), true, int(event) / 8, int(event) % 8, id);
}
template <HardEvent event>
inline void WaitFlag(int32_t id, NPUDBG_HERE) {
    npudbg_flag(here.as("WaitFlag"), false, int(event) / 8, int(event) % 8, id);
}
template <pipe_t pipe>
inline void PipeBarrier(NPUDBG_HERE) {
    static_assert(pipe != PIPE_S, "PipeBarrier does not take PIPE_S");
    pipe_barrier(pipe, here);
}

template <pipe_t source, pipe_t target>
struct TQueSync {
    void SetFlag(TEventID id, NPUDBG_HERE) { npudbg_flag(here.as("SetFlag"), true, source, target, id); }
    void WaitFlag(TEventID id, NPUDBG_HERE) { npudbg_flag(here.as("WaitFlag"), false, source, target, id); }
};
} // namespace AscendC

namespace npudbg {
// What a queue between two positions is: its memory, and the pipes that fill and use its tensors.
struct Route {
    TPosition position;
    int producer, consumer;
};

constexpr Route route_of(TPosition source, TPosition target) {
    bool is_through = source == TPosition::VECIN && target == TPosition::VECOUT;
    if (is_through || (source == TPosition::VECOUT && target == TPosition::VECIN))
        return {source, PIPE_MTE2, PIPE_MTE3};
    if (source == TPosition::CO1)
        return {source, PIPE_M, __NPU_ARCH__ == 2201 || target == TPosition::GM ? PIPE_FIX : PIPE_V};
    switch (space_of(target)) {
        case NPUDBG_SPACE_GM: return {source, space_of(source) == NPUDBG_SPACE_UB ? PIPE_V : PIPE_MTE2, PIPE_MTE3};
        case NPUDBG_SPACE_L1: return {target, source == TPosition::GM ? PIPE_MTE2 : PIPE_MTE3, PIPE_MTE1};
        case NPUDBG_SPACE_UB: return {target, source == TPosition::GM ? PIPE_MTE2 : PIPE_V, PIPE_V};
        default: return {target, source == TPosition::GM ? PIPE_MTE2 : PIPE_MTE1, PIPE_M};
    }
}

constexpr TPosition source_for(TPosition position) {
    switch (position) {
        case TPosition::VECIN:
        case TPosition::A1:
        case TPosition::B1:
        case TPosition::C1: return TPosition::GM;
        case TPosition::A2:
        case TPosition::B2:
        case TPosition::C2:
        case TPosition::C2PIPE2GM: return TPosition::A1;
        default: return position;
    }
}

constexpr TPosition target_for(TPosition position) {
    return position == TPosition::VECOUT || position == TPosition::CO1 || position == TPosition::CO2 ? TPosition::GM
                                                                                                     : position;
}
} // namespace npudbg

namespace AscendC {
struct TQueConfig {
    bool nd2nz = false, nz2nd = false, scmBlockGroup = false;
    uint32_t bufferLen = 0, bufferNumber = 0, consumerSize = 0;
    TPosition consumer[8] = {};
    bool enableStaticEvtId = false, enableLoopQueue = false;
};

template <TPosition source, TPosition target, int32_t depth, auto config = 0>
class TQueBind {
public:
    static constexpr npudbg::Route route = npudbg::route_of(source, target);
    static constexpr int32_t queDepth = depth;
    int number = -1;

    template <typename T>
    LocalTensor<T> AllocTensor(NPUDBG_HERE) {
        return LocalTensor<T>::of(npudbg_take(here.as("AllocTensor"), number), route.position);
    }
    template <typename T>
    void AllocTensor(LocalTensor<T> &tensor, NPUDBG_HERE) {
        tensor = AllocTensor<T>(here);
    }
    template <TPosition from, TPosition to, typename T>
    bool EnQue(const LocalTensor<T> &tensor, NPUDBG_HERE) {
        constexpr npudbg::Route own = npudbg::route_of(from, to);
        return npudbg_push(here.as("EnQue"), number, tensor.start.buffer, own.producer, own.consumer);
    }
    template <typename T>
    bool EnQue(const LocalTensor<T> &tensor, NPUDBG_HERE) {
        return EnQue<source, target, T>(tensor, here);
    }
    template <typename T>
    LocalTensor<T> DeQue(NPUDBG_HERE) {
        return LocalTensor<T>::of(npudbg_pop(here.as("DeQue"), number), route.position);
    }
    template <TPosition, TPosition, typename T>
    LocalTensor<T> DeQue(NPUDBG_HERE) {
        return DeQue<T>(here);
    }
    template <typename T>
    void DeQue(LocalTensor<T> &tensor, NPUDBG_HERE) {
        tensor = DeQue<T>(here);
    }
    template <typename T>
    void FreeTensor(const LocalTensor<T> &tensor, NPUDBG_HERE) {
        npudbg_free(here.as("FreeTensor"), tensor.start.buffer, route.producer, route.consumer);
    }
    int32_t GetTensorCountInQue() { return npudbg_queued(number, false); }
    bool HasTensorInQue() { return GetTensorCountInQue() > 0; }
    bool VacantInQue() { return GetTensorCountInQue() < depth; }
    bool HasIdleBuffer() { return npudbg_queued(number, true) > 0; }
    void FreeAllEvent() {}
};

template <TPosition position, int32_t depth, auto config = 0>
class TQue : public TQueBind<npudbg::source_for(position), npudbg::target_for(position), depth, config> {};

template <TPosition position = TPosition::LCM>
class TBuf {
public:
    int buffer = NPUDBG_NO_BUFFER;

    template <typename T>
    LocalTensor<T> Get() const {
        return LocalTensor<T>::of(buffer, position);
    }
    template <typename T>
    LocalTensor<T> Get(uint32_t elements) const {
        return GetWithOffset<T>(elements, 0);
    }
    template <typename T>
    LocalTensor<T> GetWithOffset(uint32_t elements, uint32_t offset) const {
        LocalTensor<T> tensor = Get<T>();
        tensor.start.offset = offset;
        tensor.SetSize(elements);
        return tensor;
    }
    template <typename T>
    LocalTensor<T> AllocTensor() const {
        return Get<T>();
    }
    template <typename T>
    void FreeTensor(const LocalTensor<T> &) {}
};
} // namespace AscendC

namespace npudbg {
// Hands out consecutive buffers of each on-chip memory.
class Arena {
public:
    template <typename Queue, typename = decltype(Queue::route)>
    bool InitBuffer(Queue &queue, uint8_t count, uint32_t bytes, NPUDBG_HERE) {
        int space = space_of(Queue::route.position);
        int64_t size = in_blocks(bytes);
        queue.number =
            npudbg_new_queue(here.as("InitBuffer"), space, take(space, count * size), count, size, Queue::queDepth);
        return true;
    }
    template <TPosition position>
    bool InitBuffer(AscendC::TBuf<position> &scratch, uint32_t bytes, NPUDBG_HERE) {
        int space = space_of(position);
        scratch.buffer =
            npudbg_buffer(here.as("InitBuffer"), space, take(space, in_blocks(bytes)), in_blocks(bytes), -1);
        return true;
    }
    template <typename Pool>
    bool InitBufPool(Pool &pool, uint32_t bytes) {
        pool.first_[Pool::space] = pool.next_[Pool::space] = take(Pool::space, in_blocks(bytes));
        return true;
    }
    template <typename Pool, typename Shared>
    bool InitBufPool(Pool &pool, uint32_t, Shared &shared) {
        pool.first_[Pool::space] = pool.next_[Pool::space] = shared.first_[Pool::space];
        return true;
    }
    void Reset(NPUDBG_HERE) {
        npudbg_barrier(here.as("Reset"), PIPE_S);
        for (int space = 0; space < NPUDBG_SPACE_GM; space++) next_[space] = first_[space];
    }
    int64_t take(int space, int64_t bytes) { return (next_[space] += bytes) - bytes; }

private:
    int64_t first_[NPUDBG_SPACE_GM + 1] = {}, next_[NPUDBG_SPACE_GM + 1] = {};
};
} // namespace npudbg

namespace AscendC {
template <TPosition position, uint32_t = 4>
struct TBufPool : npudbg::Arena {
    static constexpr int space = npudbg::space_of(position);
};

class TPipe : public npudbg::Arena {
public:
    TPipe() { Init(); }
    void Init() { npudbg_this_core()->pipe = this; }
    void Destroy(NPUDBG_HERE) { Reset(here); }
    TEventID FetchEventID(HardEvent event) { return __builtin_ctz(~uint32_t{reserved_[int(event)]}); }
    template <HardEvent event>
    TEventID FetchEventID() {
        return FetchEventID(event);
    }
    template <HardEvent event>
    TEventID AllocEventID() {
        TEventID id = FetchEventID(event);
        reserved_[int(event)] |= 1 << id;
        return id;
    }
    template <HardEvent event>
    void ReleaseEventID(TEventID id) {
        reserved_[int(event)] &= ~(1 << id);
    }

private:
    uint8_t reserved_[int(HardEvent::MAX)] = {};
};

// Give a tensor all of the unified buffer that the pipe has not handed out.
template <typename T, TPosition position>
inline bool PopStackBuffer(LocalTensor<T> &tensor, NPUDBG_HERE) {
    auto *pipe = static_cast<TPipe *>(npudbg_this_core()->pipe);
    int64_t first = pipe ? pipe->take(NPUDBG_SPACE_UB, 0) : 0;
    tensor = LocalTensor<T>(position, first, (npudbg_capacity(NPUDBG_SPACE_UB) - first) / sizeof(T), here);
    return true;
}
} // namespace AscendC

inline AscendC::TPipe *GetTPipePtr() { return static_cast<AscendC::TPipe *>(npudbg_this_core()->pipe); }
namespace AscendC {
using ::GetTPipePtr;
}
