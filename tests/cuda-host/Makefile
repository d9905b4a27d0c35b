# make [BUILD=dir] [SANITIZE=0|1] [test]
SANITIZE ?= 0
BUILD ?= ../../target/cuda-host/$(if $(filter 1,$(SANITIZE)),sanitized,plain)

# The sanitizers instrument the kernels. The libraries only tell them about stacks and allocations.
CXX = g++
CXXFLAGS = -std=c++20 -O1 -march=x86-64-v3 -fPIC -fno-semantic-interposition -fno-strict-aliasing \
	-fcf-protection=none -Wall -Wextra -Werror -MMD -DCUDA_HOST_SANITIZE=$(SANITIZE)
LDFLAGS = $(if $(filter 1,$(SANITIZE)),-fsanitize=address) -pthread -Wl,-rpath,'$$ORIGIN'
# Queued work may outlive a caller's handle on a library, so they stay loaded.
LINK_LIBRARY = $(CXX) $(LDFLAGS) -shared -Wl,-soname,$(@F),-z,defs,-z,nodelete,-Bsymbolic-functions -o $@ $^

objects = $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard $(1)/*.cpp))
LIBRARIES = $(BUILD)/libcuda.so.1 $(BUILD)/libcublas.so.13 $(BUILD)/libnvrtc.so.13 \
	$(BUILD)/libnccl.so.2
# What a machine may have beside the right libraries.
OTHERS = $(addprefix $(BUILD)/others/,libcuda-stub.so libnvrtc.so.11 libnvrtc.so.12 libcublas.so.12)
SHIM = $(addprefix $(BUILD)/,$(wildcard shim/*.h))

# Kernels that an older emulator compiled are stale, so their cache goes.
$(BUILD)/built: $(LIBRARIES) $(OTHERS) $(SHIM)
	rm -rf $(BUILD)/cache
	touch $@

test: $(BUILD)/built $(BUILD)/run-tests
	ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0 $(BUILD)/run-tests

$(BUILD)/libcuda.so.1: $(call objects,driver)
	$(LINK_LIBRARY)

$(BUILD)/libcublas.so.13: $(call objects,cublas) $(BUILD)/libcuda.so.1
	$(LINK_LIBRARY)

$(BUILD)/libnvrtc.so.13: $(call objects,nvrtc) $(BUILD)/libcuda.so.1
	$(LINK_LIBRARY)

$(BUILD)/libnccl.so.2: $(call objects,nccl) $(BUILD)/libcuda.so.1
	$(LINK_LIBRARY)

LINK_OTHER = mkdir -p $(@D) && $(CXX) -shared -fPIC -Wl,--no-as-needed,-rpath,$(abspath $(BUILD)) -o $@

$(BUILD)/others/libcuda-stub.so: others/stub.cpp
	$(LINK_OTHER) -Wl,-soname,libcuda.so.1 $^

$(BUILD)/others/libnvrtc.so.%: others/version.cpp $(BUILD)/libnvrtc.so.13
	$(LINK_OTHER) -Wl,-soname,$(@F) -DMAJOR=$* $^

$(BUILD)/others/libcublas.so.%: others/version.cpp $(BUILD)/libcublas.so.13
	$(LINK_OTHER) -Wl,-soname,$(@F) -DMAJOR=$* $^

$(BUILD)/run-tests: $(call objects,test) $(LIBRARIES)
	$(CXX) $(LDFLAGS) -o $@ $^

$(addprefix $(BUILD)/,driver/scheduler.o driver/warp.o driver/region.o cublas/gemm.o): CXXFLAGS += -O3
$(call objects,test): CXXFLAGS += -O0

$(BUILD)/%.o: %.cpp Makefile
	@mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -c -o $@ $<

$(BUILD)/shim/%.h: shim/%.h
	@mkdir -p $(@D)
	cp $< $@

.PHONY: test
-include $(wildcard $(BUILD)/*/*.d)
