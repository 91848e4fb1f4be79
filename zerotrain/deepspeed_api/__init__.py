"""DeepSpeed's own calls on top of `zerotrain.wrap`, so that `import zerotrain as deepspeed` moves a script."""
