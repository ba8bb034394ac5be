// A stand-in for MIOpen. It computes nothing, and asks for no workspace.
#include "client.cpp"

namespace {

struct Algorithm {
  int kind;
  float time;
  size_t workspace;
};

}  // namespace

#define FIND(name)                                                                  \
  int name(void*, void*, void*, void*, void*, void*, void*, void*, int, int* count, \
           Algorithm* best) {                                                       \
    return *count = 1, *best = {}, 0;                                               \
  }

extern "C" {

FIND(miopenFindConvolutionForwardAlgorithm)
FIND(miopenFindConvolutionBackwardDataAlgorithm)

int miopenConvolutionForwardGetWorkSpaceSize(void*, void*, void*, void*, void*, size_t* size) {
  return *size = 0;
}
int miopenGetReductionIndicesSize(void*, void*, void*, void*, size_t* size) { return *size = 0; }
int miopenGetReductionWorkspaceSize(void*, void*, void*, void*, size_t* size) { return *size = 0; }
}
