"""Runs mmengine and OpenMMLab configs. Translating one imports no torch, as the ranks are forked afterwards."""
