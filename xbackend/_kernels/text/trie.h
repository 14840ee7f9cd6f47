// A set of byte strings, in which a step costs the same however many there are.
#pragma once

#include <cstdint>
#include <new>
#include <string_view>
#include <vector>

namespace xb {

// Nodes are numbered as they are made, so a parent comes before its children.
class Trie {
 public:
  using Node = uint32_t;
  static constexpr Node kRoot = 0;

  size_t size() const { return nodes_.size(); }
  Node parent(Node node) const { return nodes_[node].parent; }
  char byte(Node node) const { return nodes_[node].byte; }

  // A set of bytes in one number. It may seem to hold others too, which share their bits.
  static uint64_t bit_of(char byte) { return uint64_t(1) << (byte & 63); }
  uint64_t next_bytes(Node node) const { return nodes_[node].next_bytes; }

  // The root, if there is no such child.
  Node child(Node node, char byte) const {
    if (!(next_bytes(node) & bit_of(byte))) return kRoot;
    return table_[place_of(node, byte)];
  }

  // Returns the node at the text's end.
  Node insert(std::string_view text) {
    Node node = kRoot;
    for (const char byte : text) {
      const Node known = child(node, byte);
      node = known ? known : add_child(node, byte);
    }
    return node;
  }

 private:
  struct Entry {
    uint64_t next_bytes;
    Node parent;
    char byte;
  };

  size_t place_of(Node parent, char byte) const {
    const size_t mask = table_.size() - 1;
    size_t place = (uint64_t(parent) << 8 | uint8_t(byte)) * 0x9e3779b97f4a7c15 >> 32 & mask;
    for (; table_[place]; place = (place + 1) & mask) {
      const Entry& entry = nodes_[table_[place]];
      if (entry.parent == parent && entry.byte == byte) break;
    }
    return place;
  }

  Node add_child(Node parent, char byte) {
    if (size() >= 1 << 30) throw std::bad_alloc();
    if (2 * size() > table_.size()) {
      table_.assign(2 * table_.size(), kRoot);
      for (Node node = 1; node < size(); ++node) {
        table_[place_of(nodes_[node].parent, nodes_[node].byte)] = node;
      }
    }
    nodes_[parent].next_bytes |= bit_of(byte);
    nodes_.push_back({0, parent, byte});
    return table_[place_of(parent, byte)] = Node(size() - 1);
  }

  std::vector<Entry> nodes_ = {{}};
  std::vector<Node> table_ = std::vector<Node>(256);  // of every node but the root, by its edge
};

}  // namespace xb
