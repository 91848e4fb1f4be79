# The published nuScenes model on generated streets, so that model state is nearly all of its memory.
_base_ = "../../configs/lsk3dnet/nuscenes.py"
data = dict(train=dict(_delete_=True, type="synthetic_lidarseg", size=8), batch_size=2, workers=0)
