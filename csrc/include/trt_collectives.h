/* The C interface of libtrt_collectives.so, for servers without Python.
 *
 * Each function that returns int32_t returns 0 on success. Otherwise trtCollectivesLastError has the cause.
 * A group is its global ranks in the group's own order; a position is an index into them.
 */
#ifndef TRT_COLLECTIVES_H
#define TRT_COLLECTIVES_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct {
  char bytes[128];
} TrtCollectivesUniqueId;

/* The last failure on this thread. */
const char* trtCollectivesLastError(void);

/* The TensorRT whose headers the plugins were built with, as 10000 * major + 100 * minor + patch; 0 if none. */
int32_t trtCollectivesTensorRtVersion(void);

/* One member makes the id and passes it to the others. */
int32_t trtCollectivesGetUniqueId(TrtCollectivesUniqueId* id);

/* Collective over the group, on the current device. Connect several groups in the same order on all ranks. */
int32_t trtCollectivesConnect(const int32_t* ranks, int32_t size, int32_t position, const TrtCollectivesUniqueId* id,
                              int64_t timeoutMilliseconds);

/* Destroy CUDA graphs that hold collectives first. */
int32_t trtCollectivesDisconnect(void);

/* Gives one execution context the staging buffers that overlap and the window strategies need; buffer i has
 * slotBytes[i] bytes. They are plain device memory, with which every strategy runs as plain NCCL. */
int32_t trtCollectivesReserve(const size_t* slotBytes, int32_t slotCount, int64_t* reservation);

/* Collective over a connected group. Replaces one buffer of a reservation, before its first use, by a window of `bytes`
 * bytes for the strategy "fused", "symmetric" or "copy_engine". Sets *isWindow to 1 on every member, or else to 0 on
 * every member, whose collectives on that buffer then run as plain NCCL with the same results.
 * The strategy's kernels take their self-test here, and for "fused" the group chooses its size rule. */
int32_t trtCollectivesConnectWindow(int64_t reservation, int32_t slot, size_t bytes, const char* strategy,
                                    const int32_t* ranks, int32_t size, int32_t* isWindow);

/* Says where the size rule of the reservation's "fused" windows comes from, before they are connected: "measured",
 * which is the default, "fixed", or the two sizes of trtCollectivesGetFusedRule, as in "65536,1048576". All members of
 * a group must say the same. */
int32_t trtCollectivesSetFusedRule(int64_t reservation, const char* rule);

/* Sums on this buffer take one shot up to the first size, two shots up to the second, and NCCL above that. */
int32_t trtCollectivesGetFusedRule(int64_t reservation, int32_t slot, size_t* oneShotBytes, size_t* twoShotBytes);

/* Has the sends and receives of the calls that use a reservation, which needs no buffers, travel on a connected group.
 * It must hold this rank and all of its peers, and they must choose the same one. Not collective. */
int32_t trtCollectivesCarryExchanges(int64_t reservation, const int32_t* ranks, int32_t size);

/* Put these around enqueueV3 to use a reservation (0 for none) and to learn why a collective failed.
 * The time-out bounds a whole call, so use one for each enqueueV3. Its stream must outlive it. */
int32_t trtCollectivesBeginCall(int64_t reservation);
int32_t trtCollectivesEndCall(void);

/* Names the cudaStream_t of the call that has just begun. If that is being captured, the call must end before the
 * capture does, and its graph gets two small kernels for the time-out. Otherwise each call of NCCL in a graph gets two.
 */
int32_t trtCollectivesSetCallStream(void* stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
