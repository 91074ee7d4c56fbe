// Every collective, checked by its values. The ranks are threads, or processes with the argument "processes".
// With "skip", the last rank leaves out a collective.
#include <hccl/hccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <string>
#include <thread>
#include <vector>

#include "kit.h"

constexpr int RANKS = 3;
using Numbers = std::array<int, 8>;
using Counts = std::array<uint64_t, RANKS>;
constexpr HcclDataType INT = HCCL_DATA_TYPE_INT32;

static void run(const HcclRootInfo *root, int rank, bool skips) {
    HcclComm comm;
    uint32_t size;
    OK(aclrtSetDevice(rank));
    EXPECT(HcclCommInitRootInfo(RANKS, nullptr, rank, &comm), HCCL_E_PTR);
    OK(HcclCommInitRootInfo(RANKS, root, rank, &comm));
    OK(HcclGetRankSize(comm, &size));
    EXPECT(size, RANKS);
    aclrtStream stream = new_stream();
    const int own = 10 * rank, next = (rank + 1) % RANKS, previous = (rank + RANKS - 1) % RANKS;
    char *in = holding(Numbers{own, own + 1, own + 2, own + 3, own + 4, own + 5}), *out = holding(Numbers{});
    auto gave = [&](Numbers wanted) {
        OK(aclrtSynchronizeStream(stream));
        bool is_right = get<Numbers>(out) == wanted;
        put(out, Numbers{});
        return is_right;
    };

    EXPECT(HcclAllReduce(in, out, 2, INT, HCCL_REDUCE_RESERVED, comm, stream), HCCL_E_PARA);
    EXPECT(HcclAllReduce(nullptr, out, 2, INT, HCCL_REDUCE_SUM, comm, stream), HCCL_E_PTR);
    EXPECT(HcclBroadcast(in, 2, INT, RANKS, comm, stream), HCCL_E_PARA);
    if (!(skips && rank == RANKS - 1)) {
        OK(HcclAllReduce(in, out, 2, INT, HCCL_REDUCE_SUM, comm, stream));
        TRUE(gave({30, 33}));
    }
    OK(HcclReduce(in, out, 1, INT, HCCL_REDUCE_MAX, 1, comm, stream));
    TRUE(gave({rank == 1 ? 20 : 0}));
    OK(HcclAllGather(in, out, 2, INT, comm, stream));
    TRUE(gave({0, 1, 10, 11, 20, 21}));
    OK(HcclReduceScatter(in, out, 1, INT, HCCL_REDUCE_SUM, comm, stream));
    TRUE(gave({30 + 3 * rank}));
    OK(HcclScatter(in, out, 2, INT, 2, comm, stream));
    TRUE(gave({20 + 2 * rank, 21 + 2 * rank}));
    put(out, own + 7);
    OK(HcclBroadcast(out, 1, INT, 1, comm, stream));
    TRUE(gave({17}));
    OK(HcclAlltoAll(in, 1, INT, out, 1, INT, comm, stream));
    TRUE(gave({rank, 10 + rank, 20 + rank}));

    Counts ones{1, 1, 1}, backwards{2, 1, 0}, spread{0, 2, 4}, uneven{1, 2, 1}, starts{0, 2, 5};
    OK(HcclAlltoAllV(in, ones.data(), backwards.data(), INT, out, ones.data(), spread.data(), INT, comm, stream));
    TRUE(gave({2 - rank, 0, 12 - rank, 0, 22 - rank}));
    Counts matrix[RANKS] = {uneven, uneven, uneven};
    OK(HcclAlltoAllVC(in, matrix, INT, out, INT, comm, stream));
    TRUE(gave(rank == 0 ? Numbers{0, 10, 20} : rank == 1 ? Numbers{1, 2, 11, 12, 21, 22} : Numbers{3, 13, 23}));
    OK(HcclAllGatherV(in, uneven[rank], out, uneven.data(), starts.data(), INT, comm, stream));
    TRUE(gave({0, 0, 10, 11, 0, 20}));
    OK(HcclReduceScatterV(in, uneven.data(), starts.data(), out, uneven[rank], INT, HCCL_REDUCE_MIN, comm, stream));
    TRUE(gave(rank == 1 ? Numbers{2, 3} : Numbers{int(starts[rank])}));

    HcclSendRecvItem ring[] = {{HCCL_SEND, in, 1, INT, uint32_t(next)}, {HCCL_RECV, out, 1, INT, uint32_t(previous)}};
    OK(HcclBatchSendRecv(ring, 2, comm, stream));
    TRUE(gave({10 * previous}));
    OK(HcclGroupStart());
    OK(HcclSend(in, 1, INT, previous, comm, stream));
    OK(HcclRecv(out, 1, INT, next, comm, stream));
    OK(HcclGroupEnd());
    OK(HcclBarrier(comm, stream));
    TRUE(gave({10 * next}));

    OK(HcclCommDestroy(comm));
    OK(aclrtFree(in));
    OK(aclrtFree(out));
    OK(aclrtDestroyStream(stream));
    printf("rank %d is done\n", rank);
}

int main(int count, char **arguments) {
    std::string how = count > 1 ? arguments[1] : "";
    HcclRootInfo root;
    int channel[2], status;
    OK(pipe(channel));
    for (int rank = 1; rank < RANKS && how == "processes"; rank++) {
        if (fork() == 0) {
            EXPECT(read(channel[0], &root, sizeof root), sizeof root);
            run(&root, rank, false);
            return 0;
        }
    }
    OK(aclrtSetDevice(0));
    OK(HcclGetRootInfo(&root));
    std::vector<std::thread> threads;
    for (int rank = 1; rank < RANKS; rank++) {
        if (how == "processes") EXPECT(write(channel[1], &root, sizeof root), sizeof root);
        else threads.emplace_back(run, &root, rank, how == "skip");
    }
    run(&root, 0, false);
    for (std::thread &thread : threads) thread.join();
    while (wait(&status) > 0) OK(status);
}
