// Calls a method of the stock runtime on tensors from a pipe.
//
// A tensor travels as int64 values for its rank, its sizes and its byte count, and then its bytes: inputs on standard
// input, outputs on standard output.

#include <cstdio>
#include <cstdlib>
#include <string>

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor_ptr.h>

using namespace executorch::extension;
using namespace executorch::runtime;

static void require(bool condition, const char *action) {
  if (!condition) {
    std::fprintf(stderr, "failed to %s\n", action);
    std::exit(1);
  }
}

static int64_t read_number() {
  int64_t number;
  require(std::fread(&number, sizeof number, 1, stdin) == 1, "read a size");
  return number;
}

static void write_number(int64_t number) { std::fwrite(&number, sizeof number, 1, stdout); }

static TensorPtr read_tensor(executorch::aten::ScalarType type) {
  std::vector<executorch::aten::SizesType> sizes(read_number());
  for (auto &size : sizes) size = read_number();
  std::vector<uint8_t> bytes(read_number());
  require(std::fread(bytes.data(), 1, bytes.size(), stdin) == bytes.size(), "read an input");
  return make_tensor_ptr(sizes, std::move(bytes), type);
}

static void write_tensor(const executorch::aten::Tensor &tensor) {
  write_number(tensor.dim());
  for (auto size : tensor.sizes()) write_number(size);
  write_number(tensor.nbytes());
  std::fwrite(tensor.const_data_ptr(), 1, tensor.nbytes(), stdout);
}

static void run(Module &module, const std::string &method) {
  auto meta = module.method_meta(method);
  std::vector<TensorPtr> tensors;
  std::vector<EValue> inputs;
  for (size_t index = 0; index < meta->num_inputs(); index++) {
    tensors.push_back(read_tensor(meta->input_tensor_meta(index)->scalar_type()));
    inputs.emplace_back(*tensors.back());
  }
  auto outputs = module.execute(method, inputs);
  require(outputs.ok(), "run");
  for (auto &output : *outputs) write_tensor(output.toTensor());
}
