// Just enough of protobuf's wire format to read an ONNX model, and to write a saved program.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

// A view of a message, or of a string: the wire format does not tell them apart.
struct Message {
  std::string_view bytes;

  std::string text() const { return std::string(bytes); }

  std::vector<Message> all(uint64_t number) const {
    std::vector<Message> found;
    for (std::string_view rest = bytes; !rest.empty();) {
      uint64_t key = take_varint(rest);
      std::string_view value = take_value(rest, key & 7);
      if (key >> 3 == number) found.push_back({value});
    }
    return found;
  }

  // Empty if the field is absent.
  Message operator[](uint64_t number) const {
    auto found = all(number);
    return found.empty() ? Message{} : found.back();
  }

  // Packed or not.
  std::vector<long> integers(uint64_t number) const {
    std::vector<long> found;
    for (Message field : all(number))
      while (!field.bytes.empty()) found.push_back(take_varint(field.bytes));
    return found;
  }

  long integer(uint64_t number, long absent = 0) const {
    auto found = integers(number);
    return found.empty() ? absent : found.back();
  }

  float real(uint64_t number, float absent) const {
    std::string_view value = (*this)[number].bytes;
    if (value.size() == sizeof absent) memcpy(&absent, value.data(), sizeof absent);
    return absent;
  }

 private:
  static std::string_view take(std::string_view& data, size_t size) {
    if (size > data.size()) throw std::runtime_error("the data ends too soon");
    std::string_view front = data.substr(0, size);
    data.remove_prefix(size);
    return front;
  }

  static uint64_t take_varint(std::string_view& data) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      unsigned char byte = take(data, 1)[0];
      value |= uint64_t(byte & 127) << shift;
      if (byte < 128) return value;
    }
    throw std::runtime_error("a number in the data is too long");
  }

  static std::string_view take_value(std::string_view& data, int wire_type) {
    enum { kVarint = 0, kFixed64 = 1, kFixed32 = 5 };
    if (wire_type == kFixed64 || wire_type == kFixed32)
      return take(data, wire_type == kFixed64 ? 8 : 4);
    std::string_view start = data;
    uint64_t number = take_varint(data);
    return wire_type == kVarint ? start.substr(0, start.size() - data.size()) : take(data, number);
  }
};

inline std::string encode_varint(uint64_t value) {
  std::string bytes;
  for (; value >= 128; value >>= 7) bytes += char(value | 128);
  return bytes + char(value);
}

inline std::string encode_field(uint64_t number, std::string_view value) {
  return (encode_varint(number << 3 | 2) + encode_varint(value.size())).append(value);
}
