// Built in place of the plugins when TensorRT's headers are missing.
#include "include/trt_collectives.h"

int32_t trtCollectivesTensorRtVersion() { return 0; }
