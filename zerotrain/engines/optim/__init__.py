"""The update. The engines shard and reduce, and a rule applies an optimizer to what they hold."""
