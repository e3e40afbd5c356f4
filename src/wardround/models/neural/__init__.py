"""The neural networks of the OmniMed-FL, P-FIN and FedMME papers. Every module here imports torch.

The attribute names of submodules, parameters and buffers are the tensor names in stored models. Do not rename them.
"""
