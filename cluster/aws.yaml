AWSTemplateFormatVersion: "2010-09-09"
Description: The security group and least-privilege roles that ray_cluster.yaml names.

Parameters:
  Bucket: {Type: String}
  InputPrefix: {Type: String, Default: data, Description: Nodes may read below this.}
  OutputPrefix: {Type: String, Default: runs, Description: "Nodes may read, write and delete below this."}
  Vpc: {Type: "AWS::EC2::VPC::Id", Description: The VPC that Ray launches into.}
  SshCidr:
    Type: String
    Description: Your own addresses, such as 203.0.113.7/32.
    AllowedPattern: '[0-9.]+/([89]|[12][0-9]|3[0-2])'

Resources:
  Nodes:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupName: revise-vqatd
      GroupDescription: SSH from the operator, and all traffic between nodes
      VpcId: {Ref: Vpc}
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshCidr}}
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties: {GroupId: {Ref: Nodes}, SourceSecurityGroupId: {Ref: Nodes}, IpProtocol: "-1"}

  BucketAccess:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:ListBucket
            Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}"}
          - Effect: Allow
            Action: s3:GetObject
            Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}/${InputPrefix}/*"}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}/${OutputPrefix}/*"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}]
      ManagedPolicyArns: [{Ref: BucketAccess}]
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: revise-vqatd-worker, Roles: [{Ref: WorkerRole}]}

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}]
      ManagedPolicyArns: [{Ref: BucketAccess}]
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: ["ec2:Describe*", "ec2:RunInstances"], Resource: "*"}
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: "*"
                Condition: {StringEquals: {"ec2:ResourceTag/ray-cluster-name": revise-vqatd}}
              - {Effect: Allow, Action: "iam:PassRole", Resource: {"Fn::GetAtt": [WorkerRole, Arn]}}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: revise-vqatd-head, Roles: [{Ref: HeadRole}]}
